#include "hosts/net_send_recv.h"

#include "base/errors.h"
#include "call/route.h"
#include "collectives/check.h"

namespace stretto::detail {
namespace {

constexpr std::size_t kChunksAhead = 8;

}  // namespace

Coroutine NetSendRecv::run() {
  call_ = call_sequence_.next();
  const int peer = call_->signature.root;
  const bool sends = call_->signature.op == Op::kSend;
  // What a lost rank sent before it went is still delivered.
  if (const auto cause = group.members.alarm();
      cause && (sends || cause->kind() != ErrorKind::kRankLost))
    group.members.check();
  number_ = post_.next_number();
  group.runtime.record().start_after_fence(*call_, group.global(call_->signature),
                                           longest_segment(*call_), number_,
                                           label_of(group.members, nullptr));
  Progress first = Progress::kBlocked;
  if (peer == kAnySource || group.is_local(peer)) {
    local_call_ = *call_;
    local_call_.entry = 0;
    if (peer != kAnySource) local_call_.signature.root = group.topology.local_rank_of(peer);
    first = local_.emplace(group.local->matcher(), local_call_).advance();
  }
  if (!sends && !(peer != kAnySource && local_) && first != Progress::kDone) {
    wish_ = {peer, call_->tag, local_ ? &*local_ : nullptr};
    post_.add(wish_);
    co_await until(peer, std::bind_front(&NetSendRecv::poll_receive, this));
    post_.remove(wish_);
  } else if (local_) {
    co_await until(peer, std::bind_front(&SendRecv::advance, &*local_));
  }
  if (wish_.match) {
    local_.reset();
    co_await receive_far();
  } else if (!local_) {
    co_await send_far();
  } else if (!sends) {
    source_ = group.topology.members(group.host)[local_->source()];
  }
  call_sequence_.next();
}

Progress NetSendRecv::poll_receive() {
  if (post_.is_matched(wish_)) return Progress::kDone;
  return local_ ? local_->advance() : Progress::kBlocked;
}

Coroutine NetSendRecv::send_far() {
  const int peer = call_->signature.root;
  if (group.fate_of(peer)) throw group.fail(loss_of({peer}));
  const Tuning& tuning = group.members.tuning();
  const std::size_t bytes = call_->bytes_moved();
  const NetMatcher::Announcement announcement = {call_->in.count, call_->tag,
                                                 call_->signature.dtype, bytes <= tuning.min_chunk};
  MatchKey key = {0, MatchKey::kMail, number_};
  send(peer, key, NetBuffer::of(announcement, call_->in.data, announcement.whole ? bytes : 0));
  NetBuffer acceptance;
  key.channel = MatchKey::kCts;
  if (!announcement.whole) co_await receive(peer, key, acceptance);
  key.channel = MatchKey::kData;
  for (; key.step < bytes && !announcement.whole && !has_lost_a_message();
       key.step += tuning.max_chunk) {
    send(peer, key, {call_->in.data + key.step, std::min(tuning.max_chunk, bytes - key.step)});
    co_await until_unsent(kChunksAhead);
  }
  co_await until_unsent(0);
  if (has_lost_a_message()) throw group.fail(loss_of({peer}));
}

Coroutine NetSendRecv::receive_far() {
  const Network::Message message = wish_.match.value_or(Network::Message());
  const auto announcement = message.buffer.head<NetMatcher::Announcement>();
  const Signature sent = {.op = Op::kSend, .dtype = announcement.dtype, .root = group.rank};
  const Signature expected = {.op = Op::kSend, .dtype = call_->signature.dtype, .root = group.rank};
  if (!agree({sent, announcement.count}, {expected, call_->out.count}, group.loose_dtypes)) {
    throw group.fail({ErrorKind::kMismatch,
                      cat(where(), ": rank ", group.global(group.rank), " called ", describe_call(),
                          ", but rank ", group.global(message.from), " called ",
                          describe(group.global(sent), announcement.count, announcement.tag))});
  }
  const std::size_t bytes = call_->bytes_moved();
  if (announcement.whole) {
    std::copy_n(message.buffer.data() + sizeof announcement, bytes, call_->out.data);
  } else {
    MatchKey key = {0, MatchKey::kCts, message.key.serial};
    group.send(message.from, key, {});
    key.channel = MatchKey::kData;
    for (NetBuffer chunk; key.step < bytes; key.step += chunk.bytes()) {
      co_await receive(message.from, key, chunk);
      std::memcpy(call_->out.data + key.step, chunk.data(), chunk.bytes());
    }
  }
  source_ = message.from;
}

void NetSendRecv::wake_on_change(Sleepers who) {
  if (local_) local_->wake_on_change(who);
  group.network.wake_on_change(who);
}

std::string NetSendRecv::where() const {
  const std::string name = cat("group ", quote(group.members.name()));
  return number_ == 0 ? name : cat(name, ", point-to-point call ", number_);
}

std::vector<int> NetSendRecv::missing() const {
  const int local_rank = local_ && wish_.local != nullptr ? local_->peer() : kAnySource;
  if (local_rank == kAnySource) return MultiHostCall::missing();
  return {group.topology.members(group.host)[local_rank]};
}

BlockedOn NetSendRecv::blocked_on() {
  BlockedOn blocked_on =
      local_ && wish_.local == nullptr ? local_->blocked_on() : BlockedOn{.computing = true};
  if (call_ != nullptr) blocked_on.call = cat(where(), ": ", describe_call());
  return blocked_on;
}

Error NetSendRecv::give_up(const Error& cause) {
  Error error = MultiHostCall::give_up(cause);
  post_.remove(wish_);
  group.local->matcher().quiesce();
  return error;
}

}  // namespace stretto::detail
