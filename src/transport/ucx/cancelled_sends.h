#pragma once

#include <functional>

namespace stretto::detail {

// Works around a fault of UCX's TCP transport, from 1.13 to at least 1.22.
//
// A forced close that cancels a half-written zero-copy send leaves the socket open, and UCX goes on
// polling it for writing although it will never write again. Once the peer has read what was
// queued, every wait for events returns at once. If the peer then closes its own endpoint, UCX
// frees ours on the read event, and uses it again for the write event that comes with it.
//
// UCX does not tell which socket an endpoint has. But a socket in use that is writable, and polled
// for writing, is either written to or no longer polled so after two turns. So this takes the write
// event away from the sockets that stay like that while UCX does nothing.
//
// `progress` polls the worker once, and returns whether anything has happened. So does this.
bool stop_polling_cancelled_sends(int worker_epoll, const std::function<bool()>& progress);

}  // namespace stretto::detail
