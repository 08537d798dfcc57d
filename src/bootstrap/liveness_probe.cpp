#include "bootstrap/liveness_probe.h"

#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <memory>
#include <string_view>
#include <utility>

namespace stretto::detail {
namespace {

constexpr int kProbeSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kKeepAliveSeconds = 30;
constexpr std::string_view kGoodbye = "goodbye";

using AddressInfo = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Null unless both parts are numeric.
AddressInfo parse_endpoint(const SocketAddress& endpoint) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int error = getaddrinfo(endpoint.host.c_str(), endpoint.port.c_str(), &hints, &found);
  return {error == 0 ? found : nullptr, freeaddrinfo};
}

void say(const Descriptor& socket, std::string_view text) {
  send(socket.get(), text.data(), text.size(), MSG_NOSIGNAL);
}

}  // namespace

ProbeListener::ProbeListener(const std::string& where, std::uint64_t nonce) : nonce_(nonce) {
  const AddressInfo address = parse_endpoint({address_of_interface(where), "0"});
  if (!address) return;
  Descriptor socket(::socket(address->ai_family, SOCK_STREAM | kProbeSocketFlags, 0));
  sockaddr_storage bound{};
  auto* const name = reinterpret_cast<sockaddr*>(&bound);
  socklen_t bytes = sizeof bound;
  if (!socket || bind(socket.get(), address->ai_addr, address->ai_addrlen) != 0 ||
      listen(socket.get(), SOMAXCONN) != 0 || getsockname(socket.get(), name, &bytes) != 0) {
    return;
  }
  endpoint_ = SocketAddress::of(name);
  listener_ = std::move(socket);
}

ProbeListener::~ProbeListener() {
  greet_new_watchers();
  for (const Descriptor& watcher : watchers_) say(watcher, kGoodbye);
}

void ProbeListener::greet_new_watchers() {
  while (listener_) {
    Descriptor watcher(accept4(listener_.get(), nullptr, nullptr, kProbeSocketFlags));
    if (!watcher) return;
    say(watcher, std::to_string(nonce_));
    watchers_.push_back(std::move(watcher));
  }
}

ProbeWatcher::ProbeWatcher(const SocketAddress& endpoint, std::uint64_t nonce)
    : greeting_(std::to_string(nonce)) {
  const AddressInfo address = parse_endpoint(endpoint);
  if (!address) return;
  socket_ = Descriptor(socket(address->ai_family, SOCK_STREAM | kProbeSocketFlags, 0));
  if (!socket_) return;
  // Some firewalls reset a connection that stays idle, which would look like a death.
  const int on = 1;
  setsockopt(socket_.get(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_KEEPIDLE, &kKeepAliveSeconds,
             sizeof kKeepAliveSeconds);
  if (connect(socket_.get(), address->ai_addr, address->ai_addrlen) == 0 || errno == EINPROGRESS) {
    state_ = State::kOpen;
  }
}

ProbeWatcher::State ProbeWatcher::poll() {
  while (state_ == State::kOpen) {
    std::array<char, 64> bytes{};
    const ssize_t count = recv(socket_.get(), bytes.data(), bytes.size(), 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) break;
    if (count > 0) {
      received_.append(bytes.data(), count);
      if (!greeting_.starts_with(received_)) state_ = State::kClosed;
    } else if (count < 0 && errno != ECONNRESET) {
      state_ = State::kClosed;
    } else {
      state_ = received_ == greeting_ ? State::kDied : State::kReset;
    }
  }
  return state_;
}

}  // namespace stretto::detail
