#include "transport/ucx/cancelled_sends.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

#include <algorithm>

namespace stretto::detail {
namespace {

// A socket that waits for UCX's CONN_ACK is writable and idle too, but has carried less than this.
constexpr std::uint64_t kHandshakeBytes = 1024;

// It is 0 for anything but a TCP socket.
std::uint64_t bytes_written_to(int socket) {
  tcp_info info = {};
  socklen_t size = sizeof info;
  int unacknowledged = 0;
  if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return 0;
  ioctl(socket, SIOCOUTQ, &unacknowledged);
  return info.tcpi_bytes_acked + unacknowledged;
}

bool is_writable_or_closed(int socket) {
  pollfd request = {.fd = socket, .events = POLLOUT, .revents = 0};
  return ::poll(&request, 1, 0) > 0;
}

bool is_sending(const EpollEntry& entry) {
  return (entry.events & EPOLLOUT) != 0 && bytes_written_to(entry.descriptor) > kHandshakeBytes;
}

// Returns whether the candidate is settled: it has been repaired, or has finished sending.
bool settle(const EpollEntry& candidate, const std::function<void()>& progress) {
  if (!is_writable_or_closed(candidate.descriptor)) return false;
  const std::uint64_t written = bytes_written_to(candidate.descriptor);
  // A call may serve only some of the ready sockets, but epoll takes them in turn.
  for (std::size_t calls = list_epoll_entries(candidate.epoll).size() + 1; calls > 0; --calls) {
    progress();
  }
  const std::vector<EpollEntry> entries = list_epoll_entries(candidate.epoll);
  if (std::ranges::find(entries, candidate) == entries.end() || !is_sending(candidate)) return true;
  if (bytes_written_to(candidate.descriptor) != written) return false;
  epoll_event reading = {.events = candidate.events & ~EPOLLOUT, .data = {.u64 = candidate.data}};
  epoll_ctl(candidate.epoll, EPOLL_CTL_MOD, candidate.descriptor, &reading);
  return true;
}

}  // namespace

void CancelledSends::note_candidates(int worker_epoll) {
  for (const EpollEntry& entry : list_epoll_entries(worker_epoll)) {
    if (is_sending(entry)) candidates_.push_back(entry);
  }
}

void CancelledSends::repair(const std::function<void()>& progress) {
  std::erase_if(candidates_, [&](const EpollEntry& entry) { return settle(entry, progress); });
}

}  // namespace stretto::detail
