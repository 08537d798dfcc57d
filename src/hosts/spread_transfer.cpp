#include "hosts/spread_transfer.h"

#include "base/errors.h"
#include "collectives/agreement.h"
#include "collectives/route.h"

namespace stretto::detail {
namespace {

constexpr std::size_t kChunksAhead = 8;

}  // namespace

Routine SpreadTransfer::run() {
  call_ = job_.next();
  const int peer = call_->signature.root;
  const bool sends = call_->signature.op == Op::kSend;
  // What a lost rank sent before it went is still delivered.
  if (const auto cause = group.members.alarm();
      cause && (sends || cause->kind() != ErrorKind::kRankLost))
    group.members.check();
  number_ = post_.next_number();
  group.runtime.record().start_after_fence(*call_, group.global(call_->signature),
                                           longest_piece(*call_), number_,
                                           label_of(group.members, nullptr));
  Progress first = Progress::kBlocked;
  if (peer == kAnySource || group.is_local(peer)) {
    local_call_ = *call_;
    local_call_.entry = 0;
    if (peer != kAnySource) local_call_.signature.root = group.layout.place_of(peer);
    first = local_.emplace(group.local->mailbox(), local_call_).advance();
  }
  if (!sends && !(peer != kAnySource && local_) && first != Progress::kDone) {
    wish_ = {peer, call_->tag, local_ ? &*local_ : nullptr};
    post_.add(wish_);
    co_await until(peer, std::bind_front(&SpreadTransfer::poll_receive, this));
    post_.remove(wish_);
  } else if (local_) {
    co_await until(peer, std::bind_front(&Transfer::advance, &*local_));
  }
  if (wish_.match) {
    local_.reset();
    co_await receive_far();
  } else if (!local_) {
    co_await send_far();
  } else if (!sends) {
    source_ = group.layout.members(group.host)[local_->source()];
  }
  job_.next();
}

Progress SpreadTransfer::poll_receive() {
  if (post_.is_matched(wish_)) return Progress::kDone;
  return local_ ? local_->advance() : Progress::kBlocked;
}

Routine SpreadTransfer::send_far() {
  const int peer = call_->signature.root;
  if (group.fate_of(peer)) throw group.fail(loss_of({peer}));
  const Tuning& tuning = group.members.tuning();
  const std::size_t bytes = call_->bytes_moved();
  const Post::Announcement announcement = {call_->in.count, call_->tag, call_->signature.dtype,
                                           bytes <= tuning.least_chunk};
  Topic topic = {0, Topic::kMail, number_};
  send(peer, topic, Parcel::of(announcement, call_->in.data, announcement.whole ? bytes : 0));
  Parcel acceptance;
  topic.channel = Topic::kAccept;
  if (!announcement.whole) co_await receive(peer, topic, acceptance);
  topic.channel = Topic::kData;
  for (; topic.step < bytes && !announcement.whole && !has_lost_a_message();
       topic.step += tuning.link_chunk) {
    send(peer, topic,
         {call_->in.data + topic.step, std::min(tuning.link_chunk, bytes - topic.step)});
    co_await until_unsent(kChunksAhead);
  }
  co_await until_unsent(0);
  if (has_lost_a_message()) throw group.fail(loss_of({peer}));
}

Routine SpreadTransfer::receive_far() {
  const Network::Message message = wish_.match.value_or(Network::Message());
  const auto announcement = message.parcel.head<Post::Announcement>();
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
    std::copy_n(message.parcel.data() + sizeof announcement, bytes, call_->out.data);
  } else {
    Topic topic = {0, Topic::kAccept, message.topic.serial};
    group.send(message.from, topic, {});
    topic.channel = Topic::kData;
    for (Parcel chunk; topic.step < bytes; topic.step += chunk.bytes()) {
      co_await receive(message.from, topic, chunk);
      std::memcpy(call_->out.data + topic.step, chunk.data(), chunk.bytes());
    }
  }
  source_ = message.from;
}

void SpreadTransfer::wake_on_change(Sleepers who) {
  if (local_) local_->wake_on_change(who);
  group.network.wake_on_change(who);
}

std::string SpreadTransfer::where() const {
  const std::string name = cat("group ", quote(group.members.name()));
  return number_ == 0 ? name : cat(name, ", point-to-point call ", number_);
}

std::vector<int> SpreadTransfer::missing() const {
  const int place = local_ && wish_.local != nullptr ? local_->peer() : kAnySource;
  if (place == kAnySource) return SpreadOperation::missing();
  return {group.layout.members(group.host)[place]};
}

Stall SpreadTransfer::stall() {
  Stall stall = local_ && wish_.local == nullptr ? local_->stall() : Stall{.computing = true};
  if (call_ != nullptr) stall.call = cat(where(), ": ", describe_call());
  return stall;
}

Error SpreadTransfer::give_up(const Error& cause) {
  Error error = SpreadOperation::give_up(cause);
  post_.remove(wish_);
  group.local->mailbox().quiesce();
  return error;
}

}  // namespace stretto::detail
