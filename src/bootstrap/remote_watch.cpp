#include "bootstrap/remote_watch.h"

namespace stretto::detail {

bool RemoteWatch::serve(PeerAddress& own, const PeerAddress& peer) {
  if (listener_) listener_->greet_new_watchers();
  if (!own.probe.host.empty() || tried_with_ == peer.probe.host) return false;
  tried_with_ = peer.probe.host;
  own_interface_ = own_address_ ? own_address_(peer.probe.host) : "";
  if (!own_interface_.empty())
    own.probe = listener_.emplace(own_interface_, own.block.nonce).endpoint();
  own.has_tried_to_listen = true;
  return true;
}

bool RemoteWatch::watch(int rank, const PeerAddress& address) {
  const std::uint64_t nonce = address.block.nonce;
  const auto old = watched_.find(rank);
  if (old != watched_.end() && old->second.nonce != nonce) watched_.erase(old);
  if (address.probe.host.empty()) return false;
  if (!watched_.contains(rank)) watched_.emplace(rank, Watched{nonce, {address.probe, nonce}});
  return watched_.at(rank).watcher.poll() == ProbeWatcher::State::kOpen;
}

bool RemoteWatch::has_died(int rank, bool is_current) {
  const auto watched = watched_.find(rank);
  if (watched == watched_.end()) return false;
  const ProbeWatcher::State state = watched->second.watcher.poll();
  return state == ProbeWatcher::State::kDied ||
         (state == ProbeWatcher::State::kReset && is_current);
}

}  // namespace stretto::detail
