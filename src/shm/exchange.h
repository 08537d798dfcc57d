#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/system.h"

namespace stretto::detail {

// How to reach a process's arena. The id names an abstract Unix socket, which anybody can list; the
// secret travels only with the rank's address during set-up.
struct ShmAddress {
  std::uint64_t id = 0;
  std::uint64_t secret = 0;
};

// Turns a question into its answer.
using Answerer = std::function<std::string(std::string_view question)>;
// Polls for the answer to a question. Once it has returned a value, it must not be called again. An
// empty answer means that there will be none. It never waits.
using PendingAnswer = std::function<std::optional<std::string>()>;

// Serves every process of the same user that knows the secret. One that sends only the secret gets
// the arena's descriptor. One that adds a question gets the descriptor of a file with the answer,
// so that an answer of any length is one message, for which the server never has to wait.
class DescriptorServer {
 public:
  explicit DescriptorServer(ShmAddress address);

  // Returns after stop().
  void serve(int arena, const Answerer& answerer);
  void stop();

 private:
  ShmAddress address_;
  Descriptor listener_;
};

// The descriptor, or an empty one if nobody of this user serves it. No value means that there has
// been no answer yet: the process is slow or stopped, or is dead and its child holds the socket.
std::optional<Descriptor> fetch_descriptor(ShmAddress address);

// Asks the process with this address a question of at most 64 KiB.
PendingAnswer ask_process(ShmAddress address, std::string_view question);

// False if no socket has this address here: the process has ended, or is on another machine.
bool is_served_here(ShmAddress address);

}  // namespace stretto::detail
