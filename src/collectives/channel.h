#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "call/streams.h"
#include "collectives/group_state.h"
#include "sched/task_queue.h"

namespace stretto::detail {

// What a rank posts in a round. Only the first round of a call fills in more than `round`.
struct alignas(kFalseSharingBytes) Header {
  static constexpr std::size_t kPayloadBytes = 32;

  // A rank's own choices, which need not agree.
  enum Choices : std::uint8_t {
    kZeroCopyInput = 1,   // Its buffer holds its input's Offset for each rank, not the input.
    kZeroCopyResult = 2,  // Its slice of a two-shot result is in its output, at `details.result`.
    kWantsTwoShot = 4,
  };
  struct Details {
    double factor;
    Offset result;
  };

  std::atomic<std::uint32_t> round = 0;
  std::uint32_t choices = 0;
  Signature signature;
  std::uint64_t count = 0;    // Of the longest segment.
  std::uint64_t balance = 0;  // See agreement.h.
  union {
    std::array<std::byte, kPayloadBytes> payload{};
    Details details;
  };
};
static_assert(offsetof(Header, payload) + Header::kPayloadBytes == kCacheLineBytes);

// A rank's part of a channel, in its own arena. Its buffers follow from the next page on.
struct ChannelBlock {
  Offset next = 0;
  Text<kLongestStreamName + 8> stream;
  alignas(kFalseSharingBytes) WakeRequest wake;
  std::array<Header, 2> headers;
};

// The work of one rank, counted to show how it grows with the size of the group.
struct WorkCounters {
  std::uint64_t rounds = 0;  // Each reads one line from each peer.
  std::uint64_t bytes_read = 0;
};

// Where a group's collectives on one stream meet. Only the holder of its queue uses it.
//
// Every collective is a series of rounds in which all ranks take part. In round k a rank writes
// header and buffer k % 2, stores k with release, waits until it has loaded k from every peer with
// acquire, and only then reads their headers and buffers. It posts round k + 1 after it has read
// all that it wants of round k. So a rank that has seen all of round k + 1 knows that nobody still
// reads round k, and may write round k + 2 over it: two buffers need no barrier at a call's end.
// No rank gets two rounds ahead, so the counter may wrap. Two ranks instead swap two buffers each
// round: each writes into the one that it has just read, which is in its cache and which only it
// was reading. After posting, a rank fences, looks once, and wakes the sleepers if the round is
// complete; the last to fence finds it so.
class Channel {
 public:
  // What a call's algorithm remembers about a peer.
  struct Source {
    const std::byte* input = nullptr;   // If it is read in place.
    const std::byte* result = nullptr;  // Likewise.
    std::size_t bytes = 0;
  };

  Channel(GroupState& members, StreamId stream, std::shared_ptr<TaskQueue> queue);

  GroupState& members() const { return members_; }
  StreamId stream() const { return stream_; }
  const std::shared_ptr<TaskQueue>& queue() const { return queue_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  // Whether all ranks have opened this channel. Nothing below may be used before.
  bool connected() { return connected_ || connect(); }

  // For the round after the last one posted.
  Header& next_header() { return own_->headers[(round_ + 1) % 2]; }
  std::byte* next_buffer(std::size_t bytes) {
    return buffers_[(round_ + 1) % 2].for_writing(bytes);
  }

  void post() {
    publish();
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (arrived()) wake_sleepers();
  }

  // For a call's first round. The record is written while the lines are in flight.
  void post_and_record(const Call& call, std::size_t count) {
    publish();
    record_.start_after_fence(call, members_.global(call.signature), count, calls, label_);
    if (arrived()) wake_sleepers();
  }

  // For two ranks: has both lines of the next round fetched side by side.
  void prefetch_next_headers() {
    prefetch_for_writing(reinterpret_cast<const std::byte*>(&next_header()), 1);
    __builtin_prefetch(&peers_[1 - rank_].block->headers[(round_ + 1) % 2]);
  }

  // Whether every rank has posted this round. It polls one line at a time.
  bool arrived() {
    for (; arrivals_ < size_; ++arrivals_) {
      if (arrivals_ != rank_ && !has_posted(arrivals_)) return false;
    }
    return true;
  }

  // For the last round posted, once it has arrived. Of two ranks, neither may read its own buffer.
  const Header& header(int rank) const { return peers_[rank].block->headers[round_ % 2]; }
  const std::byte* buffer(int rank) const { return peers_[rank].buffers[round_ % 2]; }

  void wake_on_change(Sleepers who) { own_->wake.set(who); }
  std::vector<int> missing() const;
  std::uint32_t round() const { return round_; }

  void relabel();
  // `group "dp", stream "tables"`.
  std::string name() const;

  // The largest cell when a rank stages one, one for each peer, or one for each rank.
  const std::size_t whole_cell;
  const std::size_t peer_cell;
  const std::size_t rank_cell;
  // The longest segment that is sure to be staged whole in one round; the same for a one-shot sum.
  const std::size_t small_bytes;
  const std::size_t small_sum_bytes;

  // Scratch space of the running call, by rank.
  std::vector<Source> sources;
  std::vector<const std::byte*> operands;
  std::vector<double> factors;

  // For one-way staging, and for large outputs: from this rank's own input, and from its peers.
  Bypass staging;
  std::array<Bypass, 2> collecting;

  std::uint64_t calls = 0;
  WorkCounters counters;

 private:
  struct Peer {
    ChannelBlock* block = nullptr;
    Doorbell* doorbell = nullptr;
    std::array<const std::byte*, 2> buffers{};
    Offset offset = 0;
  };

  void publish() {
    next_header().round.store(round_ + 1, std::memory_order_release);
    ++round_;
    arrivals_ = 0;
    ++counters.rounds;
  }
  bool has_posted(int rank) const {
    return header(rank).round.load(std::memory_order_acquire) == round_;
  }
  void wake_sleepers() {
    for (int rank = 0; rank < size_; ++rank) {
      if (rank != rank_) peers_[rank].block->wake.serve(*peers_[rank].doorbell);
    }
  }
  bool connect();
  bool find(int rank);

  GroupState& members_;
  Record& record_;
  int rank_;
  int size_;
  std::uint32_t round_ = 0;
  int arrivals_ = 0;
  bool connected_ = false;
  ChannelBlock* own_ = nullptr;
  std::vector<Peer> peers_;
  std::array<LazyRange, 2> buffers_;
  record::Label label_;
  StreamId stream_;
  std::shared_ptr<TaskQueue> queue_;
};

// How the record names a group or one of its streams.
record::Label label_of(const GroupState& members, StreamId stream);

}  // namespace stretto::detail
