#include "transport/net/net_transport.h"

#include <string>

#include "base/text.h"
#include "base/wire.h"
#include "transport/net/net_link.h"

namespace stretto::detail {

NetTransport::NetTransport(Runtime& runtime, GroupState& group, PeerMonitor& local_peers,
                           std::shared_ptr<Network> network, std::vector<int> addresses)
    : runtime_(runtime),
      group_(group),
      local_peers_(local_peers),
      network_(std::move(network)),
      addresses_(std::move(addresses)),
      group_key_(network_->next_group_key(group.name(), addresses_)),
      peers_(std::make_shared<std::vector<Peer>>(group.size())) {
  for (int rank = 0; rank < group.size(); ++rank) ranks_by_address_[addresses_[rank]] = rank;
  network_->attach(group_key_, [this](NetMessage message) { receive(std::move(message)); });
  group.add_monitor(*this);
}

NetTransport::~NetTransport() { network_->detach(group_key_, encode_last_vote()); }

MatchKey NetTransport::next_collective(StreamId stream) {
  const std::scoped_lock lock(mutex_);
  return {group_key_, hash_of(name_of(stream)) | std::uint64_t{1} << 63, ++collectives_[stream]};
}

void NetTransport::send(int to, MatchKey key, const NetBuffer& buffer,
                        const std::shared_ptr<Transfers>& transfers, std::size_t offset) {
  watch(to);
  key.group = group_key_;
  const int address = addresses_[to];
  const std::size_t bytes = buffer.bytes();
  const bool lends = would_lend(buffer);
  const std::uint64_t number = transfers->begin_send(bytes);
  const auto done = [peers = peers_, to, address, transfers, number, bytes, lends](bool ok) {
    if (lends) transfers->take_back(address);
    transfers->end_send(number, bytes, ok);
    --(*peers)[to].pending_sends;
  };
  if (lends) transfers->lend(address);
  ++(*peers_)[to].pending_sends;
  try {
    network_->send(address, key, buffer, done, offset);
  } catch (...) {
    done(false);
    throw;
  }
}

NetBuffer NetTransport::copy_if_lent(const NetBuffer& buffer) const {
  return would_lend(buffer) ? network_->pool().copy_of(buffer.data(), buffer.bytes()) : buffer;
}

void NetTransport::post(int from, MatchKey key, Network::PostedBuffer buffer) {
  key.group = group_key_;
  network_->post(addresses_[from], key, std::move(buffer));
}

void NetTransport::unpost(int from, MatchKey key) {
  key.group = group_key_;
  network_->unpost(addresses_[from], key);
}

// A rank announces its leaving to the ranks that it is connected to at that time. This message
// makes the connection, and gets the announcement as its reply if it has come too late.
void NetTransport::watch(int rank) {
  std::atomic<bool>& is_watched = (*peers_)[rank].is_watched;
  if (is_watched.load(std::memory_order_relaxed) || is_watched.exchange(true)) return;
  if (network_->traits().connects_lazily && reaches(rank)) send_control(rank, MatchKey::kWatch, "");
}

std::optional<NetBuffer> NetTransport::take(int from, const MatchKey& key) {
  const std::scoped_lock lock(mutex_);
  auto found = inbox_.extract({key, from});
  if (!found) return std::nullopt;
  return std::move(found.mapped());
}

std::optional<NetMessage> NetTransport::take_packet(int from) {
  const std::scoped_lock lock(mutex_);
  const auto queue = packets_.find(from);
  if (queue == packets_.end() || queue->second.empty()) return std::nullopt;
  NetMessage packet = std::move(queue->second.front());
  queue->second.pop_front();
  return packet;
}

std::unique_ptr<Link> NetTransport::open_link(int rank, const Tuning& tuning) {
  links_transfers_.push_back(std::make_shared<Transfers>());
  return std::make_unique<NetLink>(*this, rank, tuning, links_transfers_.back());
}

PeerState NetTransport::reported_state(int rank) const {
  // What the rank has said about the group came before the end of its connection.
  const Network::Connection connection = network_->connection_to(addresses_[rank]);
  const PeerState in_group = (*peers_)[rank].state.load();
  if (connection.was_cut && in_group == PeerState::kActive) return PeerState::kDisconnected;
  const PeerState state = peer_state(connection.exit_state, in_group);
  return state == PeerState::kActive && !connection.is_open ? PeerState::kLeftGroup : state;
}

// A rank may receive a message and leave before the engine has reported the send as done. So while
// sends to it are pending, it counts as gone only after a moment. MPI never reports a send that its
// receiver has stopped waiting for.
PeerState NetTransport::state_of(int rank) {
  constexpr Duration kTimeToReportSends = std::chrono::milliseconds(500);
  if (!reaches(rank)) return PeerState::kActive;
  const PeerState state = reported_state(rank);
  Peer& peer = (*peers_)[rank];
  if (state == PeerState::kActive || peer.pending_sends.load() == 0) return state;
  const std::scoped_lock lock(mutex_);
  if (!peer.since_gone) peer.since_gone.emplace();
  return peer.since_gone->elapsed() < kTimeToReportSends ? PeerState::kActive : state;
}

std::future<PeerStatus> NetTransport::ask(int rank, std::string_view stream) {
  if (!reaches(rank)) return {};
  std::unique_lock lock(mutex_);
  const std::uint64_t sequence = ++status_requests_;
  std::future<PeerStatus> reply = unanswered_[sequence].get_future();
  lock.unlock();
  send_control(rank, MatchKey::kStatusRequest, stream, sequence);
  return reply;
}

PeerProcess NetTransport::process_of(int rank) {
  return reaches(rank) ? PeerProcess(network_, addresses_[rank]) : PeerProcess();
}

void NetTransport::send_site(int to, std::uint16_t index) {
  send_control(to, MatchKey::kSite, wire::encode(text_of_site(index)), index);
}

SiteText NetTransport::site_of(int rank, std::uint16_t index) {
  const std::scoped_lock lock(mutex_);
  return sites_[{rank, index}];
}

bool NetTransport::request_vote(int rank) {
  if ((*peers_)[rank].owes_vote.exchange(true)) return false;
  send_control(rank, MatchKey::kVoteRequest, "");
  return true;
}

Vote NetTransport::vote_of(int rank) {
  const std::scoped_lock lock(mutex_);
  const auto found = votes_.find(rank);
  return found != votes_.end() ? found->second : Vote();
}

std::string NetTransport::encode_last_vote() {
  Vote vote = local_peers_.vote_of(group_.rank());
  vote.is_final = false;  // The receiver sets it.
  return vote != Vote() ? wire::encode(vote) : "";
}

// A final vote proves that its rank is gone, to ranks that can only see a connection end.
std::map<int, Vote> NetTransport::votes_to_tell() {
  std::unique_lock lock(mutex_);
  std::map<int, Vote> votes = votes_;
  lock.unlock();
  for (const int rank : group_.local_ranks()) votes[rank] = local_peers_.vote_of(rank);
  std::erase_if(votes, [&](const auto& entry) {
    return entry.first != group_.rank() && !entry.second.is_final;
  });
  return votes;
}

void NetTransport::take_votes(int from, std::map<int, Vote> votes) {
  const std::scoped_lock lock(mutex_);
  for (auto& [rank, vote] : votes) {
    if (Vote& known = votes_[rank]; !known.is_final) known = std::move(vote);
  }
  (*peers_)[from].owes_vote.store(false);
}

// Every rank that accepts a failure passes it on, in case the first one dies while it is sending.
void NetTransport::announce_failure(const Failure& failure) {
  const std::string encoded = failure.encode();
  send_to_connected(MatchKey::kFailure, encoded);
  network_->spread_failure(group_key_, encoded);
}

void NetTransport::announce_close() {
  network_->spread_own_exception();
  has_announced_close_.store(true);
  send_to_connected(MatchKey::kClose, encode_last_vote());
}

void NetTransport::send_control(int to, MatchKey::Channel channel, std::string_view text,
                                std::uint64_t sequence) {
  network_->send(addresses_[to], {group_key_, channel, sequence}, {text.data(), text.size()});
}

void NetTransport::send_to_connected(MatchKey::Channel channel, std::string_view text) {
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (reaches(rank) && network_->has_connected_to(addresses_[rank])) {
      send_control(rank, channel, text);
    }
  }
}

void NetTransport::receive(NetMessage message) {
  const std::uint64_t channel = message.key.channel;
  if (channel == MatchKey::kFailure || channel == MatchKey::kFailureNews) {
    group_.set_remote_failure(Failure::decode(message.buffer.text()));
    // News may come from a rank that is not in the group.
    if (channel == MatchKey::kFailure) {
      (*peers_)[rank_at(message.from)].state.store(PeerState::kFailed);
    }
    return runtime_.scheduler().on_failure();
  }
  const int from = rank_at(message.from);
  if (channel == MatchKey::kWatch) {
    if (has_announced_close_.load()) send_control(from, MatchKey::kClose, encode_last_vote());
    return;
  }
  if (channel == MatchKey::kClose) {
    Vote last = message.buffer.bytes() > 0 ? wire::decode<Vote>(message.buffer.text()) : Vote();
    last.is_final = true;
    take_votes(from, {{from, std::move(last)}});
    return (*peers_)[from].state.store(PeerState::kLeftGroup);
  }
  if (channel == MatchKey::kVoteRequest) {
    return send_control(from, MatchKey::kVoteReply, wire::encode(votes_to_tell()));
  }
  if (channel == MatchKey::kVoteReply) {
    return take_votes(from, wire::decode<std::map<int, Vote>>(message.buffer.text()));
  }
  if (channel == MatchKey::kStatusRequest) {
    const PeerStatus status = local_peers_.ask(group_.rank(), message.buffer.text()).get();
    return send_control(from, MatchKey::kStatusReply, wire::encode(status), message.key.sequence);
  }
  const std::scoped_lock lock(mutex_);
  if (channel == MatchKey::kStatusReply) {
    PeerStatus status;
    if (message.buffer.bytes() > 0) status = wire::decode<PeerStatus>(message.buffer.text());
    unanswered_.extract(message.key.sequence).mapped().set_value(std::move(status));
  } else if (channel == MatchKey::kSite) {
    sites_[{from, message.key.sequence}] = message.buffer.head<SiteText>();
  } else if (channel == MatchKey::kPacket || channel == MatchKey::kDataPacket) {
    packets_[from].push_back(std::move(message));
  } else {
    inbox_[{message.key, from}] = std::move(message.buffer);
  }
}

}  // namespace stretto::detail
