#include "transport/shm/channel.h"

#include <algorithm>
#include <new>
#include <utility>

#include "base/text.h"

namespace stretto::detail {
namespace {

// Counters start close to where they wrap, so that every run crosses that point.
constexpr std::uint32_t kFirstRound = -100U;

std::size_t buffer_stride(const Tuning& tuning) { return round_up(tuning.buffer, page_bytes()); }

std::size_t local_size(const ShmTransport& transport) {
  return transport.group().local_ranks().size();
}

}  // namespace

Offset find_channel(const ShmPeer& peer, std::string_view stream) {
  Offset offset = peer.block->channels.load();
  while (offset != 0) {
    const auto* block = peer.process->mapping().at<ChannelBlock>(offset);
    if (block->stream.view() == stream) break;
    offset = block->next;
  }
  return offset;
}

// The caller keeps other threads from opening a channel of this group at the same time.
Channel::Channel(ShmTransport& transport, StreamId stream, std::shared_ptr<TaskQueue> queue)
    : serves_whole_calls(!transport.group().spans_hosts()),
      whole_cell(transport.tuning().cell(1)),
      peer_cell(transport.tuning().cell(local_size(transport) - 1)),
      rank_cell(transport.tuning().cell(local_size(transport))),
      small_bytes(std::min(
          {peer_cell, transport.tuning().smallest_step, transport.tuning().zero_copy - 1})),
      small_sum_bytes(std::min(small_bytes, transport.tuning().one_shot)),
      sources(local_size(transport)),
      operands(local_size(transport)),
      factors(local_size(transport)),
      transport_(transport),
      group_(transport.group()),
      tuning_(transport.tuning()),
      record_(transport.runtime().record()),
      rank_(group_.topology().local_rank_of(group_.rank())),
      size_(static_cast<int>(local_size(transport))),
      round_(kFirstRound),
      peers_(size_),
      stream_(stream),
      queue_(std::move(queue)) {
  ShmPeers& peers = transport.peers();
  const Offset offset = peers.allocate(page_bytes() + 2 * buffer_stride(tuning_), page_bytes());
  own_ = new (peer(rank_).process->mapping().at(offset)) ChannelBlock;
  own_->next = peers.own().channels.load();
  own_->stream = name_of(stream);
  for (Header& header : own_->headers) header.round.store(kFirstRound);
  peers.own().channels.store(offset);
  relabel();
}

std::string Channel::where() const {
  if (!group_.is_set_up()) return group_.label() + ", set-up";
  return cat(group_.label(stream_), ", call ", calls);
}

std::map<int, Site> Channel::posted_sites() const {
  std::map<int, Site> sites;
  for (int rank = 0; rank < size_; ++rank) {
    if (has_posted(rank)) sites[group_.local_ranks()[rank]] = header(rank).site();
  }
  return sites;
}

SitesByRank Channel::sites() const {
  SitesByRank sites;
  for (const auto& [rank, site] : posted_sites()) {
    sites[group_.global(rank)] = read_site(*transport_.peers()[rank].process, site.index());
  }
  return sites;
}

Error Channel::fail_with(const Mismatch& mismatch, const SitesByRank& sites) const {
  const std::string reason = mismatch.text + transport_.runtime().status().explain(sites);
  return group_.fail(Failure::of_call(ErrorKind::kMismatch, mismatch.ranks, where(), reason));
}

void Channel::note_different_lines() noexcept try {
  std::uint32_t lines = 0;
  for (int rank = 0; rank < size_; ++rank) lines += line_term(rank, header(rank).site().line());
  if (partings.is_new_parting(calls, lines)) {
    transport_.runtime().status().note_parting(describe_parting(where(), sites()));
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the call matters more.
}

// A rank fills in its ChannelBlock, and then makes it the head of its list with one seq_cst store.
// A block's name and `next` never change after that, so peers walk the list without a lock. The
// last rank to make that store finds all blocks here, and wakes those that are asleep.
bool Channel::connect() {
  bool all = true;
  for (int rank = 0; rank < size_; ++rank) {
    if (peers_[rank].block != nullptr) continue;
    const Process& process = *peer(rank).process;
    if (const Offset offset = find_channel(peer(rank), name_of(stream_))) {
      peers_[rank] = {.block = process.mapping().at<ChannelBlock>(offset),
                      .doorbell = &process.doorbell(),
                      .offset = offset};
    } else {
      all = false;
    }
  }
  if (!all) return false;
  const std::size_t stride = buffer_stride(tuning_);
  for (int rank = 0; rank < size_; ++rank) {
    for (int parity = 0; parity < 2; ++parity) {
      // Two ranks swap their first buffers each round, and leave their second ones unused.
      const int owner = size_ == 2 ? (rank + parity) % 2 : rank;
      const Offset offset =
          peers_[owner].offset + page_bytes() + (size_ == 2 ? 0 : parity * stride);
      const LazyRange range(peer(owner).process->mapping(), offset, stride);
      peers_[rank].buffers.at(parity) = range.data();
      if (rank == rank_) buffers_.at(parity) = range;
    }
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_sleepers();
  connected_ = true;
  return true;
}

std::vector<int> Channel::missing() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    const bool has_come = connected_ ? has_posted(rank) : peers_[rank].block != nullptr;
    if (!has_come) ranks.push_back(group_.local_ranks()[rank]);
  }
  return ranks;
}

}  // namespace stretto::detail
