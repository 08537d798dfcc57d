#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/interfaces.h"
#include "base/system.h"

namespace stretto::detail {

// A TCP connection that shows the death of a rank on another host while the world is being set up,
// before the network engine has connected the hosts. It carries no data of the program's.
//
// A rank listens, greets each watcher with the nonce of its address, and says goodbye when its
// set-up ends in any way. The kernel closes the connection when the process dies, and keeps it open
// while the process is merely slow or stopped. So an end after the right greeting and without a
// goodbye is a death. A probe that cannot be made is no error: the death is then left to the
// timeout.
class ProbeListener {
 public:
  // `where` is a numeric address or the name of an interface.
  ProbeListener(const std::string& where, std::uint64_t nonce);
  ~ProbeListener();
  ProbeListener(const ProbeListener&) = delete;
  ProbeListener& operator=(const ProbeListener&) = delete;

  // Its host is empty if there is no probe.
  const SocketAddress& endpoint() const { return endpoint_; }
  void greet_new_watchers();

 private:
  std::uint64_t nonce_;
  Descriptor listener_;
  SocketAddress endpoint_;
  std::vector<Descriptor> watchers_;
};

class ProbeWatcher {
 public:
  enum class State : std::uint8_t {
    kOpen,
    kReset,   // It ended before the greeting. That is a death if the endpoint is current.
    kClosed,  // It ended with a goodbye, or could not be made, which proves nothing.
    kDied,
  };

  ProbeWatcher(const SocketAddress& endpoint, std::uint64_t nonce);

  State poll();

 private:
  std::string greeting_;
  std::string received_;
  Descriptor socket_;
  State state_ = State::kClosed;
};

}  // namespace stretto::detail
