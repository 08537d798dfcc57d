#include "coll/shm/cross_memory.h"

#include <algorithm>
#include <atomic>

namespace stretto::detail {

bool CrossMemoryCopy::suits(const Channel& channel, const Call& call) {
  // Staging is costly only where each staged byte has one reader, and all ranks are busy sending.
  // In a one-way call, the sender stages while the receiver reads.
  const Op op = call.signature.op;
  const bool can_gain = op == Op::kAllToAll || (op == Op::kAllGather && channel.size() == 2);
  const std::size_t bytes = longest_segment_bytes(call);
  if (!can_gain || bytes < channel.tuning().cross_memory || channel.cross_memory_has_failed) {
    return false;
  }
  if (bytes <= channel.small_bytes) return false;  // try_one_round may have staged it already.
  // Peers read an input in the arena with no help from the kernel.
  const Mapping& arena = channel.peer(channel.rank()).process->mapping();
  return !arena.find(call.in.at(0).data, 1);
}

void CrossMemoryCopy::stage(std::size_t round) {
  if (round > 0) {
    channel_.next_header().details.read_has_failed = read_has_failed_;
    return;
  }
  choices_ = Header::kCrossMemoryInput;
  auto* const addresses = reinterpret_cast<const std::byte**>(
      channel_.next_buffer(channel_.size() * sizeof(std::byte*)));
  for (int rank = 0; rank < channel_.size(); ++rank) addresses[rank] = call_.in.at(rank).data;
}

void CrossMemoryCopy::read_headers() {
  const int me = channel_.rank();
  for (int rank = 0; rank < channel_.size(); ++rank) {
    longest_bytes_ = std::max(longest_bytes_, channel_.header(rank).count * element_bytes_);
    const auto* const addresses = reinterpret_cast<const std::byte* const*>(channel_.buffer(rank));
    channel_.sources[rank] = {.input = rank == me ? call_.in.at(me).data : addresses[me]};
  }
}

bool CrossMemoryCopy::collect(std::size_t round) {
  if (round == 0) read_headers();
  const std::size_t offset = round * step_bytes();
  if (offset >= longest_bytes_) return true;
  for (int i = 0; i < channel_.size() && !read_has_failed_; ++i) {
    read_step_from((channel_.rank() + i) % channel_.size(), offset);
  }
  return false;
}

void CrossMemoryCopy::read_step_from(int rank, std::size_t offset) {
  const Segment segment = call_.out.at(rank);
  const std::size_t bytes = part(segment.count * element_bytes_, offset, step_bytes());
  if (bytes == 0) return;
  std::byte* const to = segment.data + offset;
  const std::byte* const from = channel_.sources[rank].input + offset;
  if (rank == channel_.rank()) {
    if (to != from) collect_segment(to, from, bytes, longest_bytes_, /*is_own=*/true);
    return;
  }
  const ShmPeer& peer = channel_.peer(rank);
  const Process& self = *channel_.peer(channel_.rank()).process;
  const bool knows_its_pid = peer.process->header().pid_namespace == self.header().pid_namespace;
  std::atomic<bool> all_read = knows_its_pid && peer.is_active();
  if (all_read) {
    channel_.counters.bytes_read += bytes;
    channel_.transport().kernels().in_parts(bytes, [&](std::size_t begin, std::size_t end) {
      if (!peer.process->read(to + begin, from + begin, end - begin)) all_read = false;
    });
  }
  read_has_failed_ = !all_read;
}

bool CrossMemoryCopy::any_read_has_failed() const {
  for (int rank = 0; rank < channel_.size(); ++rank) {
    if (channel_.header(rank).details.read_has_failed) return true;
  }
  return false;
}

}  // namespace stretto::detail
