#pragma once

#include <cstdint>
#include <functional>

#include "base/system.h"

namespace stretto::detail {

// How to reach a process's arena. The id names an abstract Unix socket, which anybody can list; the
// secret travels only through the store.
struct Address {
  std::uint64_t id = 0;
  std::uint64_t secret = 0;
};

// Hands a descriptor to every process of the same user that knows the secret.
class DescriptorServer {
 public:
  explicit DescriptorServer(Address address);

  // Returns after stop().
  void serve(int descriptor);
  void stop();

 private:
  Address address_;
  Descriptor listener_;
};

// Fetches the descriptor; empty if nobody of this user serves it. While it waits it keeps calling
// `check`, which may throw.
Descriptor fetch_descriptor(Address address, const std::function<void()>& check);

}  // namespace stretto::detail
