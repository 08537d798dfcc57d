#include "coll/shm/two_shot.h"

#include <array>

namespace stretto::detail {

TwoShot::TwoShot(Channel& channel, const Call& call)
    : Algorithm(channel, call),
      bytes_(call.in.count * element_bytes_),
      slice_bytes_(round_up(divide_up(bytes_, channel.size()), kCacheLineBytes)),
      cell_bytes_(std::min(slice_bytes_, channel.rank_cell)),
      receives_(route_.receives_from(channel.rank())) {}

TwoShot::Window TwoShot::window(int rank, std::size_t step) const {
  const std::size_t start = rank * slice_bytes_;
  const std::size_t offset = step * cell_bytes_;
  return {start + offset, part(part(bytes_, start, slice_bytes_), offset, cell_bytes_)};
}

void TwoShot::choose() {
  Header& header = channel_.next_header();
  header.details.factor = call_.factor;
  if (expose(bytes_, [&](int /*rank*/) { return call_.in.at(0); })) {
    choices_ |= Header::kZeroCopyInput;
  }
  // With a residual, this rank's output is not the others' result.
  if (receives_ && call_.residual == nullptr && bytes_ >= channel_.tuning().zero_copy) {
    const Mapping& arena = channel_.peer(channel_.rank()).process->mapping();
    if (const auto offset = arena.find(call_.out.data, bytes_)) {
      choices_ |= Header::kZeroCopyResult;
      header.details.result = *offset;
    }
  }
}

void TwoShot::stage(std::size_t round) {
  if (round == 0) choose();
  if ((choices_ & Header::kZeroCopyInput) != 0) return;
  for (int rank = 0; rank < channel_.size(); ++rank) {
    const auto [offset, bytes] = window(rank, round);
    if (rank == channel_.rank() || bytes == 0) continue;
    const std::size_t at = rank * cell_bytes_;
    copy(channel_.next_buffer(at + bytes) + at, call_.in.data + offset, bytes);
  }
}

void TwoShot::read_headers() {
  read_factors();
  std::uint32_t common_choices = choices_;
  for (int rank = 0; rank < channel_.size(); ++rank) {
    const Header& header = channel_.header(rank);
    common_choices &= header.choices();
    const bool zero_copy_result = (header.choices() & Header::kZeroCopyResult) != 0;
    channel_.sources[rank] = {
        .input = rank == channel_.rank() ? call_.in.data : exposed_by(rank),
        .result = zero_copy_result ? in_arena_of(rank, header.details.result) : nullptr};
  }
  // With no buffer involved, long steps are best: a core reads the shared cache faster than it
  // reads what another core has only just written.
  if (common_choices == (Header::kZeroCopyInput | Header::kZeroCopyResult)) {
    cell_bytes_ = channel_.tuning().long_step;
  }
}

bool TwoShot::collect(std::size_t round) {
  if (round == 0) read_headers();
  if (receives_ && round > 0) {
    for (int i = 1; i < channel_.size(); ++i) {
      const int rank = (channel_.rank() + i) % channel_.size();
      const Window step = window(rank, round - 1);
      if (step.bytes == 0) continue;
      const std::byte* result = channel_.sources[rank].result;
      deliver(step, result != nullptr ? result + step.offset
                                      : channel_.buffer(rank) + rank * cell_bytes_);
    }
  }
  if (round * cell_bytes_ >= slice_bytes_) return true;
  sum(round);
  return false;
}

void TwoShot::sum(std::size_t step) {
  const Window own = window(channel_.rank(), step);
  if (own.bytes == 0) return;
  const std::size_t at = channel_.rank() * cell_bytes_;
  for (int rank = 0; rank < channel_.size(); ++rank) {
    const std::byte* input = channel_.sources[rank].input;
    channel_.operands[rank] = input != nullptr ? input + own.offset : channel_.buffer(rank) + at;
  }
  if ((choices_ & Header::kZeroCopyResult) != 0) {
    return reduce_operands(call_.out.data + own.offset, nullptr, own.bytes);
  }
  std::byte* const cell = channel_.next_buffer(at + own.bytes) + at;
  if (receives_ && call_.residual == nullptr) {
    // The sum goes to the output first, because a copy can overwrite the cell's cache lines without
    // fetching them from the peers that last read them.
    reduce_operands(call_.out.data + own.offset, nullptr, own.bytes);
    return copy(cell, call_.out.data + own.offset, own.bytes);
  }
  reduce_operands(cell, nullptr, own.bytes);
  if (receives_) deliver(own, cell);
}

void TwoShot::deliver(Window window, const std::byte* result) {
  std::byte* out = call_.out.data + window.offset;
  if (call_.residual == nullptr) return copy(out, result, window.bytes);
  const std::array<const std::byte*, 2> terms = {result, call_.residual + window.offset};
  reduce(ReduceOp::kSum, {.out = out, .sources = terms.data(), .source_count = 2}, window.bytes);
}

}  // namespace stretto::detail
