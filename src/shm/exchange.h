#pragma once

#include <cstdint>
#include <optional>

#include "base/system.h"

namespace stretto::detail {

// How to reach a process's arena. The id names an abstract Unix socket, which anybody can list; the
// secret travels only with the rank's address during set-up.
struct ShmAddress {
  std::uint64_t id = 0;
  std::uint64_t secret = 0;
};

// Hands a descriptor to every process of the same user that knows the secret.
class DescriptorServer {
 public:
  explicit DescriptorServer(ShmAddress address);

  // Returns after stop().
  void serve(int descriptor);
  void stop();

 private:
  ShmAddress address_;
  Descriptor listener_;
};

// The descriptor, or an empty one if nobody of this user serves it. No value means that there has
// been no answer yet: the process is slow or stopped, or is dead and its child holds the socket.
std::optional<Descriptor> fetch_descriptor(ShmAddress address);

// False if no socket has this address here: the process has ended, or is on another machine.
bool is_served_here(ShmAddress address);

}  // namespace stretto::detail
