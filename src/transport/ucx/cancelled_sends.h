#pragma once

#include <functional>
#include <vector>

#include "base/epoll.h"

namespace stretto::detail {

// Works around a fault of UCX's TCP transport, from 1.13 to at least 1.22.
//
// When a forced close cancels a half-written zero-copy send (uct_tcp_ep_purge), the socket stays
// open and keeps EPOLLOUT in UCX's epoll set, although UCX will never write to it again. Once the
// peer has read what was queued, every wait for events returns at once. If the peer's CONN_FIN then
// arrives, uct_tcp_iface_handle_events frees the uct_tcp_ep for the read event, and uses it again
// for the write event.
//
// UCX does not tell which socket an endpoint has. So every socket that is in the middle of sending
// at a forced close is a candidate. A healthy one that is writable is written to, or loses
// EPOLLOUT, when UCX gives it a turn. From a candidate that does neither, this class removes
// EPOLLOUT behind UCX's back.
class CancelledSends {
 public:
  // Call it just before the close, which may take the TCP transport out of the worker's epoll set.
  void note_candidates(int worker_epoll);
  // Costs one system call for each candidate until that is writable. It then calls `progress`,
  // which is ucp_worker_progress, some more times.
  void repair(const std::function<void()>& progress);
  bool has_candidates() const { return !candidates_.empty(); }

 private:
  std::vector<EpollEntry> candidates_;
};

}  // namespace stretto::detail
