#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "call/check.h"
#include "call/partings.h"
#include "call/site_wording.h"
#include "call/streams.h"
#include "kernels/bypass.h"
#include "kernels/copy.h"
#include "sched/task_queue.h"
#include "transport/shm/shm_transport.h"

namespace stretto::detail {

// What a rank posts in a round. After a call's first round, only `round` and `read_has_failed` are
// filled in.
struct alignas(kFalseSharingBytes) Header {
  static constexpr std::size_t kPayloadBytes = 32;
  static constexpr int kChoiceBits = 3;
  static_assert(Site::kIndexBits + Site::kLineBits + kChoiceBits <= 32);

  // What a rank has chosen for its own part of a call. If the ranks' choices do not go together,
  // all of them restart the call with another algorithm (see Collective::read_headers).
  enum Choices : std::uint8_t {
    kZeroCopyInput = 1,   // The buffer holds the input's Offset for each rank, not the input.
    kZeroCopyResult = 2,  // Its slice of a two-shot result is in its output, at details.result.
    kWantsTwoShot = 4,
    // The buffer holds the input's address for each rank. The header has no free bit for this
    // choice, so it shares one with kZeroCopyResult. Only reductions use that, and they never use
    // this.
    kCrossMemoryInput = kZeroCopyResult,
  };
  struct Details {
    double factor;
    Offset result;
    bool read_has_failed;  // In the later rounds of a CrossMemoryCopy.
  };
  struct Offer {
    std::uint64_t round = 0;  // Channel::rounds of the last round that carried an offer.
    std::size_t calls = 0;
  };

  // The site and the choices share a word that is written whole. Bit-fields would have to load it
  // first, and so wait for a cache line that the peers have been polling.
  void set(Site site, std::uint32_t choices) {
    site_and_choices = site.bits() << kChoiceBits | choices;
  }
  Site site() const { return Site(site_and_choices >> kChoiceBits); }
  std::uint32_t choices() const { return site_and_choices & ((1U << kChoiceBits) - 1); }

  std::atomic<std::uint32_t> round = 0;
  std::uint32_t site_and_choices = 0;
  Signature signature;
  std::uint64_t count = 0;    // The elements of the longest segment.
  std::uint64_t balance = 0;  // See balance_of in call/check.h.
  union {
    std::array<std::byte, kPayloadBytes> payload{};
    Details details;
  };
  // See coll/shm/piggyback.h. It has a cache line of its own, which other calls do not touch.
  Offer offer;
};
static_assert(offsetof(Header, payload) + Header::kPayloadBytes == kCacheLineBytes);

// A rank's part of a channel, in its own arena. Its buffers follow from the next page on.
struct ChannelBlock {
  Offset next = 0;
  StreamName stream;
  std::atomic<std::uint64_t> calls_across_hosts = 0;  // For PeerStatus::calls.
  std::atomic<std::uint16_t> site_across_hosts = 0;
  alignas(kFalseSharingBytes) WakeRequest wake;
  std::array<Header, 2> headers;
};

// Where a peer's ChannelBlock for this stream is, or zero if the peer has not opened it.
Offset find_channel(const ShmPeer& peer, std::string_view stream);

// The work of one rank, counted to show how it grows with the size of the group.
struct WorkCounters {
  std::uint64_t rounds = 0;  // Each round reads one cache line from each peer.
  std::uint64_t bytes_read = 0;
};

// The later calls that this rank has added to a round. See coll/shm/piggyback.h.
struct Piggyback {
  // What precedes a call's input in the buffer. Ranks compare its bytes.
  struct Descriptor {
    std::uint64_t signature;
    std::uint32_t count;
    std::uint32_t source_line;  // Site::line
  };
  struct Entry {
    Descriptor descriptor;
    std::size_t offset;  // Of the descriptor, in each rank's buffer.
  };

  std::vector<Entry> calls;  // Once the round has arrived, only those that all ranks have added.
  std::size_t finished = 0;
  std::vector<std::span<const std::byte>> outputs;  // Scratch space for making an offer.
  std::size_t task_limit = 1;                       // The most queued tasks in the next offer.
};

// Where the ranks of one host meet for a group's collectives on one stream. Its ranks are local
// ranks. Only the holder of its queue uses it.
//
// Every collective is a series of rounds in which all ranks take part. In round k a rank writes
// header and buffer k % 2, stores k with release, waits until it has loaded k from every peer with
// acquire, and only then reads their headers and buffers. It posts round k + 1 after it has read
// all that it wants of round k. So a rank that has seen all of round k + 1 knows that nobody still
// reads round k, and may write round k + 2 over it: two buffers need no barrier at a call's end.
// No rank gets two rounds ahead, so the counter may wrap. In a group of two, the ranks instead swap
// two buffers each round: each writes into the one that it has just read, which is in its cache and
// which only it was reading. After posting, a rank fences, checks once whether all ranks have
// posted, and if so wakes the sleeping peers. The last rank to fence always sees that all have
// posted.
class Channel {
 public:
  // What a call's algorithm remembers about a peer.
  struct Source {
    const std::byte* input = nullptr;   // The peer's input, if it is read zero-copy.
    const std::byte* result = nullptr;  // The peer's two-shot result, if it is read zero-copy.
    std::size_t bytes = 0;
  };

  Channel(ShmTransport& transport, StreamId stream, std::shared_ptr<TaskQueue> queue);

  ShmTransport& transport() const { return transport_; }
  GroupState& group() const { return group_; }
  const Tuning& tuning() const { return tuning_; }
  const ShmPeer& peer(int rank) const { return transport_.peers()[group_.local_ranks()[rank]]; }
  StreamId stream() const { return stream_; }
  const std::shared_ptr<TaskQueue>& queue() const { return queue_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  // Whether all ranks have opened this channel. Nothing below may be used before.
  bool connected() { return connected_ || connect(); }

  // The header and the buffer of the round after the last one posted.
  Header& next_header() { return own_->headers[(round_ + 1) % 2]; }
  std::byte* next_buffer(std::size_t bytes) {
    return buffers_[(round_ + 1) % 2].for_writing(bytes);
  }

  void post() {
    publish();
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (arrived()) wake_sleepers();
  }

  // Posts a call's first round. The record is written while the cache lines are in flight.
  void post_first_round(const Call& call, std::size_t count) {
    publish();
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (serves_whole_calls) log_start(call, count);
    if (arrived()) wake_sleepers();
  }

  void log_start(const Call& call, std::size_t count) {
    record_.log_start(call, group_.global(call.signature), count, calls, label_);
  }

  // Counts a collective across hosts, where the peers can see it.
  void count_call_across_hosts(Site site) {
    own_->site_across_hosts.store(site.index(), std::memory_order_relaxed);
    own_->calls_across_hosts.store(++calls);
  }

  // In a group of two, prefetches both headers of the next round, so that the two cache misses
  // overlap.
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

  // These read the last round posted, once it has arrived.
  // In a group of two, a rank must not read its own buffer: the peer may be overwriting it.
  const Header& header(int rank) const { return peers_[rank].block->headers[round_ % 2]; }
  const std::byte* buffer(int rank) const { return peers_[rank].buffers[round_ % 2]; }

  void wake_on_change(Sleepers who) { own_->wake.set(who); }
  // The group ranks that have not opened the channel, or have not posted this round.
  std::vector<int> missing() const;
  // How many rounds this rank has posted. Unlike the number in a header, it never wraps.
  std::uint64_t rounds() const { return counters.rounds; }

  // Call it when the group has been renamed.
  void relabel() { label_ = group_.record_label(stream_); }
  // `group "dp", stream "tables", call 3`, or `group "dp", set-up`.
  std::string where() const;
  // Fails the group because of the present call. By default the sites are those in the headers.
  Error fail_with(const Mismatch& mismatch) const { return fail_with(mismatch, sites()); }
  Error fail_with(const Mismatch& mismatch, const SitesByRank& sites) const;
  // Call it when the headers of a first round agree in all but the lines of their sites.
  [[gnu::cold]] void note_different_lines() noexcept;
  // The sites of the ranks that have posted a first round, by group rank.
  std::map<int, Site> posted_sites() const;

  // False in a group that spans hosts, where a call on this channel is only a step of the program's
  // call, and is neither counted nor recorded. It is also false while the set-up measures.
  bool serves_whole_calls;
  // Some rank could not read a peer's memory through the kernel. All ranks set it in the same
  // round.
  bool cross_memory_has_failed = false;
  // A cell is what a rank stages for one receiver in one round. These are its largest sizes when
  // the rank stages one cell for all receivers, one for each peer, or one for each rank.
  const std::size_t whole_cell;
  const std::size_t peer_cell;
  const std::size_t rank_cell;
  // The longest segment that is sure to be staged whole in one round.
  const std::size_t small_bytes;
  // The longest such segment that is also summed with the one-shot algorithm.
  const std::size_t small_sum_bytes;

  // Scratch space of the running call, by rank.
  std::vector<Source> sources;
  std::vector<const std::byte*> operands;
  std::vector<double> factors;

  // These choose between cached and non-temporal stores: for staging a one-way call, and for
  // copying into a large output from this rank's own input and from its peers.
  Bypass staging;
  std::array<Bypass, 2> collecting;

  std::uint64_t calls = 0;
  Piggyback piggyback;
  PartingFilter partings;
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
  SitesByRank sites() const;

  ShmTransport& transport_;
  GroupState& group_;
  const Tuning& tuning_;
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

}  // namespace stretto::detail
