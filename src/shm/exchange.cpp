#include "shm/exchange.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "base/errors.h"
#include "base/numbers.h"
#include "base/wire.h"

namespace stretto::detail {
namespace {

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;
constexpr int kAnswerMilliseconds = 250;
constexpr auto kRetryPause = std::chrono::milliseconds(2);
// The most connections that are kept before they have sent the secret. The oldest makes way for a
// new one, so that silent clients can neither use up descriptors nor keep a rank out; a rank that
// is dropped tries again.
constexpr std::size_t kMaxWaiting = 16;
constexpr std::size_t kMaxQuestionBytes = 64 * kKiB;

Descriptor open_socket() {
  Descriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | kSocketFlags, 0));
  if (!socket) throw_system_error("open a socket", errno);
  return socket;
}

// Calls bind or connect with the abstract name of `address`.
template <class Action>
bool with_name(Action action, const Descriptor& socket, ShmAddress address) {
  sockaddr_un name = {.sun_family = AF_UNIX, .sun_path = {}};
  const std::string text = cat("stretto-", std::hex, address.id);
  text.copy(name.sun_path + 1, text.size());
  const auto bytes = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + text.size());
  return action(socket.get(), reinterpret_cast<const sockaddr*>(&name), bytes) == 0;
}

bool same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0 &&
         peer.uid == geteuid();
}

// One byte, with room for one descriptor.
struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec data = {.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

void send_descriptor(const Descriptor& client, int descriptor) {
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
  sendmsg(client.get(), &message.header, MSG_NOSIGNAL);
}

// Empty if the server has hung up, and no value if nothing has come yet.
std::optional<Descriptor> receive_descriptor(const Descriptor& server) {
  DescriptorMessage message;
  const ssize_t bytes = recvmsg(server.get(), &message.header, MSG_CMSG_CLOEXEC);
  if (bytes < 0 && errno == EAGAIN) return std::nullopt;
  if (bytes <= 0) return Descriptor();
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr || (message.header.msg_flags & MSG_CTRUNC) != 0) {
    throw_system_error("receive a peer's shared memory", EMFILE);
  }
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(int));
  return Descriptor(descriptor);
}

void serve_client(const Descriptor& client, std::uint64_t secret, int arena,
                  const Answerer& answerer) noexcept try {
  std::array<char, sizeof secret + kMaxQuestionBytes> request;
  const ssize_t bytes = recv(client.get(), request.data(), request.size(), 0);
  std::string_view question(request.data(), std::max<ssize_t>(bytes, 0));
  if (wire::take<std::uint64_t>(question) != secret) return;
  if (question.empty()) return send_descriptor(client, arena);
  const std::string answer = answerer(question);
  const Descriptor file(memfd_create("answer", MFD_CLOEXEC));
  if (write(file.get(), answer.data(), answer.size()) == std::ssize(answer)) {
    send_descriptor(client, file.get());
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the client sees a hang-up.
}

bool send_request(const Descriptor& server, std::uint64_t secret, std::string_view question) {
  const std::string request = wire::encode(secret).append(question);
  return send(server.get(), request.data(), request.size(), MSG_NOSIGNAL) >= 0;
}

// Empty if the server hung up, or did not answer in time.
Descriptor ask_for_arena(const Descriptor& server, std::uint64_t secret) {
  if (!send_request(server, secret, "")) return Descriptor();
  pollfd reply = {.fd = server.get(), .events = POLLIN, .revents = 0};
  if (poll(&reply, 1, kAnswerMilliseconds) <= 0) return Descriptor();
  Descriptor arena = receive_descriptor(server).value_or(Descriptor());
  // Wait for the server to hang up, so that a finished set-up has left no connection open there.
  pollfd hang_up = {.fd = server.get(), .events = 0, .revents = 0};
  poll(&hang_up, 1, kAnswerMilliseconds);
  return arena;
}

std::optional<std::string> receive_answer(const Descriptor& server) noexcept try {
  const std::optional<Descriptor> file = receive_descriptor(server);
  if (!file) return std::nullopt;
  std::string answer(std::max<off_t>(lseek(file->get(), 0, SEEK_END), 0), 0);
  return pread(file->get(), answer.data(), answer.size(), 0) == std::ssize(answer) ? answer : "";
} catch (const std::exception&) {
  return "";
}

}  // namespace

DescriptorServer::DescriptorServer(ShmAddress address)
    : address_(address), listener_(open_socket()) {
  if (!with_name(bind, listener_, address) || listen(listener_.get(), SOMAXCONN) != 0) {
    throw_system_error("listen on a Unix socket", errno);
  }
}

void DescriptorServer::serve(int arena, const Answerer& answerer) {
  std::deque<Descriptor> waiting;
  for (;;) {
    std::vector<pollfd> events;
    events.reserve(waiting.size() + 1);
    for (const Descriptor& client : waiting) events.push_back({client.get(), POLLIN, 0});
    events.push_back({listener_.get(), POLLIN, 0});
    if (poll(events.data(), events.size(), -1) < 0) std::this_thread::sleep_for(kRetryPause);
    if ((events.back().revents & (POLLHUP | POLLNVAL)) != 0) return;
    for (auto i = std::ssize(waiting) - 1; i >= 0; --i) {
      if (events[i].revents == 0) continue;
      serve_client(waiting[i], address_.secret, arena, answerer);
      waiting.erase(waiting.begin() + i);
    }
    if (events.back().revents == 0) continue;
    Descriptor client(accept4(listener_.get(), nullptr, nullptr, kSocketFlags));
    if (!client) {
      std::this_thread::sleep_for(kRetryPause);  // Out of descriptors, perhaps only for now.
    } else if (same_user(client)) {
      if (waiting.size() == kMaxWaiting) waiting.pop_front();
      waiting.push_back(std::move(client));
    }
  }
}

void DescriptorServer::stop() { shutdown(listener_.get(), SHUT_RDWR); }

PendingAnswer ask_process(ShmAddress address, std::string_view question) {
  const auto server = std::make_shared<Descriptor>(open_socket());
  if (!with_name(connect, *server, address) || !same_user(*server) ||
      !send_request(*server, address.secret, question)) {
    return [] { return std::optional<std::string>(""); };
  }
  return [server] { return receive_answer(*server); };
}

bool is_served_here(ShmAddress address) {
  const Descriptor server = open_socket();
  return with_name(connect, server, address) || errno != ECONNREFUSED;
}

std::optional<Descriptor> fetch_descriptor(ShmAddress address) {
  const Descriptor server = open_socket();
  if (!with_name(connect, server, address)) {
    return errno == EAGAIN ? std::nullopt : std::optional(Descriptor());
  }
  if (!same_user(server)) return Descriptor();
  Descriptor arena = ask_for_arena(server, address.secret);
  return arena ? std::optional(std::move(arena)) : std::nullopt;
}

}  // namespace stretto::detail
