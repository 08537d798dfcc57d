#include "collectives/channel.h"

#include <algorithm>
#include <new>

#include "base/text.h"

namespace stretto::detail {
namespace {

// Counters start close to where they wrap, so that every run crosses it.
constexpr std::uint32_t kFirstRound = -100U;

std::string_view text_of(StreamId stream) {
  return stream != nullptr ? *stream : std::string_view();
}

std::size_t buffer_stride(const GroupState& members) {
  return round_up(members.tuning().buffer, page_bytes());
}

}  // namespace

record::Label label_of(const GroupState& members, StreamId stream) {
  return {quote(stream != nullptr ? cat(members.name(), "/", *stream) : members.name())};
}

// The caller keeps other threads from opening a channel of this group at the same time.
Channel::Channel(GroupState& members, StreamId stream, std::shared_ptr<TaskQueue> queue)
    : whole_cell(members.tuning().cell(1)),
      peer_cell(members.tuning().cell(members.size() - 1)),
      rank_cell(members.tuning().cell(members.size())),
      small_bytes(
          std::min({peer_cell, members.tuning().smallest_step, members.tuning().zero_copy - 1})),
      small_sum_bytes(std::min(small_bytes, members.tuning().one_shot)),
      sources(members.size()),
      operands(members.size()),
      factors(members.size()),
      members_(members),
      record_(members.record()),
      rank_(members.rank()),
      size_(members.size()),
      round_(kFirstRound),
      peers_(members.size()),
      stream_(stream),
      queue_(std::move(queue)) {
  const Offset offset = members.allocate(page_bytes() + 2 * buffer_stride(members), page_bytes());
  own_ = new (members[rank_].process->mapping().at(offset)) ChannelBlock;
  own_->next = members.own().channels.load();
  own_->stream = text_of(stream);
  for (Header& header : own_->headers) header.round.store(kFirstRound);
  members.own().channels.store(offset);
  relabel();
}

void Channel::relabel() { label_ = label_of(members_, stream_); }

std::string Channel::name() const {
  const std::string group = cat("group ", quote(members_.name()));
  return stream_ != nullptr ? cat(group, ", stream ", quote(*stream_)) : group;
}

bool Channel::find(int rank) {
  const Member& member = members_[rank];
  for (Offset offset = member.block->channels.load(); offset != 0;) {
    auto* block = member.process->mapping().at<ChannelBlock>(offset);
    if (block->stream.view() == text_of(stream_)) {
      peers_[rank] = {.block = block, .doorbell = &member.process->doorbell(), .offset = offset};
      return true;
    }
    offset = block->next;
  }
  return false;
}

bool Channel::connect() {
  bool all = true;
  for (int rank = 0; rank < size_; ++rank) all &= peers_[rank].block != nullptr || find(rank);
  if (!all) return false;
  const std::size_t stride = buffer_stride(members_);
  for (int rank = 0; rank < size_; ++rank) {
    for (int parity = 0; parity < 2; ++parity) {
      const int owner = size_ == 2 ? (rank + parity) % 2 : rank;
      const Offset offset =
          peers_[owner].offset + page_bytes() + (size_ == 2 ? 0 : parity * stride);
      const LazyRange range(members_[owner].process->mapping(), offset, stride);
      peers_[rank].buffers.at(parity) = range.data();
      if (rank == rank_) buffers_.at(parity) = range;
    }
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_sleepers();
  return connected_ = true;
}

std::vector<int> Channel::missing() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (connected_ ? !has_posted(rank) : peers_[rank].block == nullptr) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace stretto::detail
