// The network's messages: sending them, placing their payloads, and delivering them to groups.

#include "transport/net/network.h"

#include <algorithm>
#include <set>
#include <thread>

#include "base/numbers.h"
#include "base/stopwatch.h"
#include "base/text.h"

namespace stretto::detail {
namespace {

// How long the transfers of a failed call may go on before their peers are disconnected.
constexpr Duration kReclaimGrace = std::chrono::seconds(2);

}  // namespace

Network::Network(Doorbell& bell, std::unique_ptr<NetEngine> engine, int address, int size)
    : bell_(bell),
      address_(address),
      traits_(engine->traits()),
      peers_(size),
      engine_(std::move(engine)) {
  if (traits_.connects_lazily) return;
  for (Peer& peer : peers_) peer.is_greeted = peer.is_heard = true;
}

Network::~Network() {
  say_farewell({.is_last = true});
  engine_->stop();
}

void Network::start(ProcessStatus* status) {
  status_ = status;
  engine_->start(*this);
  started_ = true;
  engine_->before_finalize([this] { say_farewell({ExitState::kClean, true}); });
  greet(first_neighbours()[0]);
}

void Network::changed() {
  ++version_;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_.serve(bell_);
}

void Network::wake_on_change(Sleepers who) {
  wake_.set(who);
  if (who != kNobody) engine_->hand_over();
}

void Network::send(int to, const MatchKey& key, const NetBuffer& buffer, NetEngine::Done done,
                   std::size_t offset) {
  if (to != address_) {
    greet(to);
    return send_now(to, key, buffer, std::move(done), offset);
  }
  if (done) done(true);
  {
    const std::scoped_lock lock(delivery_mutex_);
    deliver_to_group({to, key, buffer});
  }
  changed();
}

void Network::send_now(int to, const MatchKey& key, const NetBuffer& buffer, NetEngine::Done done,
                       std::size_t offset) {
  NetEngine::Done report;
  if (done) {
    report = [this, done = std::move(done)](bool ok) {
      done(ok);
      changed();
    };
  }
  Peer& peer = peers_[to];
  const std::scoped_lock lock(peer.sending);
  engine_->send(to, {key, offset, buffer.bytes(), peer.messages_sent, address_}, buffer,
                std::move(report));
  ++peer.messages_sent;
}

void Network::post(int from, const MatchKey& key, PostedBuffer buffer) {
  const std::scoped_lock lock(posted_mutex_);
  posted_[{key, from}] = std::move(buffer);
}

void Network::unpost(int from, const MatchKey& key) {
  const std::scoped_lock lock(posted_mutex_);
  posted_.erase({key, from});
}

// A receive into the program's memory starts under `posted_mutex_`, so none starts after the
// buffers have been taken out here. A peer accepts every message without waiting for a matching
// call, so the transfers that have started end soon, unless the peer or its link has stopped.
void Network::reclaim(std::span<const std::shared_ptr<Transfers>> all) {
  {
    const std::scoped_lock lock(posted_mutex_);
    std::erase_if(posted_, [&](const auto& entry) {
      return std::ranges::find(all, entry.second.transfers) != all.end();
    });
  }
  for (Stopwatch waited; !engine_->stopped(); engine_->poll()) {
    std::set<int> borrowers;
    for (const auto& transfers : all) borrowers.merge(transfers->borrowers());
    if (borrowers.empty()) return;
    if (waited.elapsed() > kReclaimGrace) {
      for (const int address : borrowers) {
        if (!peers_[address].is_lost.load()) peers_[address].was_cut.store(true);
        engine_->disconnect(address);
      }
    }
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

NetEngine::Listener::Destination Network::on_header(const NetHeader& header) {
  NetMessage message = {.from = static_cast<int>(header.from), .key = header.key, .buffer = {}};
  std::shared_ptr<Transfers> lender;
  const std::scoped_lock lock(posted_mutex_);
  const auto posted = posted_.find({header.key, message.from});
  if (posted != posted_.end() && header.offset + header.bytes <= posted->second.bytes.size() &&
      buffers_are_intact(posted->second.guard)) {
    message.buffer =
        NetBuffer::borrowing(posted->second.bytes.data() + header.offset, header.bytes);
    lender = posted->second.transfers;
  } else {
    message.buffer = pool_.allocate(header.bytes);
  }
  Destination destination = {message.buffer,
                             [this, message, lender, number = header.number](bool ok) {
                               if (lender) lender->take_back(message.from);
                               on_payload(message, number, ok);
                             }};
  if (lender) lender->lend(message.from);
  ++peers_[message.from].arriving;
  return destination;
}

void Network::on_payload(NetMessage message, std::uint64_t number, bool ok) {
  const int from = message.from;
  Peer& peer = peers_[from];
  {
    const std::scoped_lock lock(delivery_mutex_);
    --peer.arriving;
    try {
      if (!ok || peer.is_lost.load()) {
        peer.is_broken = true;
      } else if (number != peer.messages_delivered) {
        // The payload in front of it may never arrive, if the failure has made its sender
        // disconnect. News that is delivered a second time is dropped.
        if (message.key.channel == MatchKey::kFailureNews) deliver(message);
        peer.out_of_order[number] = std::move(message);
      } else {
        deliver(std::move(message));
        while (auto next = peer.out_of_order.extract(++peer.messages_delivered)) {
          deliver(std::move(next.mapped()));
        }
      }
    } catch (const std::exception&) {
      // Without the memory for a message, the connection is as good as lost.
      peer.is_broken = true;
    }
    settle_loss(from);
  }
  changed();
}

void Network::on_lost(int from) {
  {
    const std::scoped_lock lock(delivery_mutex_);
    peers_[from].is_broken = true;
    settle_loss(from);
  }
  changed();
}

void Network::deliver(NetMessage message) {
  switch (message.key.channel) {
    case MatchKey::kHello:
      peers_[message.from].is_heard.store(true);
      return greet(message.from);
    case MatchKey::kPing:
      return on_ping(message);
    case MatchKey::kPong:
      return on_pong(message);
    case MatchKey::kExitNews:
      return spread_exit(static_cast<int>(message.key.sequence), message.buffer.head<Farewell>());
    case MatchKey::kQuestion:
      return on_question(message);
    case MatchKey::kAnswer:
      return on_answer(message);
    case MatchKey::kExceptionNews:
      pass_on_exception(static_cast<int>(message.key.sequence), message.buffer);
      return;
    case MatchKey::kFailureNews:
      if (!pass_on_failure(message.key.group, message.buffer)) return;
      [[fallthrough]];
    default:
      deliver_to_group(std::move(message));
  }
}

void Network::deliver_to_group(NetMessage message) {
  const MatchKey key = message.key;
  if (const auto receiver = receivers_.find(key.group); receiver != receivers_.end()) {
    receiver->second(std::move(message));
  } else if (key.channel == MatchKey::kStatusRequest) {
    send(message.from, {key.group, MatchKey::kStatusReply, key.sequence}, {});
  } else if (!detached_.contains(key.group)) {
    // News is kept anyway, and is often about a group that this rank will never be in.
    if (key.channel != MatchKey::kFailureNews)
      before_set_up_[key.group].push_back(std::move(message));
  } else if (key.channel == MatchKey::kWatch || key.channel == MatchKey::kVoteRequest) {
    const std::string_view vote = detached_[key.group];
    send(message.from, {key.group, MatchKey::kClose}, {vote.data(), vote.size()});
  }
}

std::uint64_t Network::next_group_key(const std::string& name, const std::vector<int>& addresses) {
  std::uint64_t hash = hash_of(name);
  for (const int address : addresses) hash = mix64(hash + address);
  const std::scoped_lock lock(delivery_mutex_);
  const std::uint64_t epoch = next_epochs_[hash]++;
  return mix64(hash + epoch) | 1;
}

void Network::attach(std::uint64_t group, Receiver receiver) {
  const std::scoped_lock lock(delivery_mutex_);
  if (auto early = before_set_up_.extract(group)) {
    for (NetMessage& message : early.mapped()) receiver(std::move(message));
  }
  if (auto news = news_of_failure(group)) receiver(std::move(*news));
  receivers_[group] = std::move(receiver);
}

void Network::detach(std::uint64_t group, std::string_view last_vote) {
  const std::scoped_lock lock(delivery_mutex_);
  receivers_.erase(group);
  detached_[group] = last_vote;
}

}  // namespace stretto::detail
