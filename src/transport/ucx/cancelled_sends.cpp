#include "transport/ucx/cancelled_sends.h"

#include <poll.h>
#include <sys/epoll.h>

#include <algorithm>
#include <vector>

#include "base/epoll.h"

namespace stretto::detail {
namespace {

bool is_ready_for(int descriptor, short event) {
  pollfd request = {.fd = descriptor, .events = event, .revents = 0};
  return ::poll(&request, 1, 0) > 0 && (request.revents & event) != 0;
}

std::vector<EpollEntry> entries_with_write_event(int epoll) {
  std::vector<EpollEntry> entries = list_epoll_entries(epoll);
  std::erase_if(entries, [](const EpollEntry& entry) {
    return (entry.events & EPOLLOUT) == 0 || !is_ready_for(entry.descriptor, POLLOUT);
  });
  return entries;
}

}  // namespace

bool stop_polling_cancelled_sends(int worker_epoll, const std::function<bool()>& progress) {
  if (!is_ready_for(worker_epoll, POLLIN)) return false;
  std::vector<EpollEntry> idle = entries_with_write_event(worker_epoll);
  // One poll may serve only some of the ready sockets, and epoll gives them their turns in order.
  for (std::size_t polls = 2 * idle.size(); polls > 0; --polls) {
    if (progress()) return true;
    const std::vector<EpollEntry> now = entries_with_write_event(worker_epoll);
    std::erase_if(idle,
                  [&](const EpollEntry& entry) { return std::ranges::count(now, entry) == 0; });
  }
  for (const EpollEntry& entry : idle) {
    epoll_event without_writing = {.events = entry.events & ~EPOLLOUT, .data = {.u64 = entry.data}};
    epoll_ctl(entry.epoll, EPOLL_CTL_MOD, entry.descriptor, &without_writing);
  }
  return false;
}

}  // namespace stretto::detail
