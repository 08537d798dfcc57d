#include "coll/shm/piggyback.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "call/route.h"
#include "coll/shm/small_call.h"
#include "coll/shm/staging_layout.h"

namespace stretto::detail {
namespace {

// Each call is checked against the outputs of all before it, so a long offer is quadratic.
constexpr std::size_t kMaxOfferedCalls = 127;

// Ranks compare the bytes of their Descriptors, which works only if their counts must be equal.
bool can_share_round(const Channel& channel, const Call& call) {
  const Op op = call.signature.op;
  return op != Op::kBarrier && !counts_vary(op) && has_plain_arguments(call) &&
         is_small(channel, call, op, channel.size(), longest_segment_bytes(call));
}

// Appends calls to this rank's next buffer.
class Offer {
 public:
  Offer(Channel& channel, const Call& first) : channel_(channel), state_(channel.piggyback) {
    const StagingLayout cells(channel, first.signature, longest_segment_bytes(first));
    end_ = cells.in_header ? 0 : cells.cell_bytes * (cells.per_peer ? channel.size() - 1 : 1);
    state_.outputs = {output_of(first)};
  }

  // Returns whether all of them were added.
  bool add(std::span<const Call> calls, Site site) {
    return std::ranges::all_of(calls, [&](const Call& call) { return add(call, site); });
  }

 private:
  std::span<const std::byte> output_of(const Call& call) const {
    const std::size_t segments = output_is_per_peer(call.signature.op) ? channel_.size() : 1;
    return {call.out.data, call.out.count * size_of(call.signature.dtype) * segments};
  }

  bool add(const Call& call, Site site) {
    if (state_.calls.size() == kMaxOfferedCalls || !can_share_round(channel_, call)) return false;
    const Op op = call.signature.op;
    const std::size_t bytes =
        longest_segment_bytes(call) * (input_is_per_peer(op) ? channel_.size() : 1);
    const std::size_t next =
        end_ + round_up(sizeof(Piggyback::Descriptor) + bytes, sizeof(Piggyback::Descriptor));
    const bool sends = !from_root(op) || call.signature.root == channel_.rank();
    const auto writes_input = [&](std::span<const std::byte> output) {
      return overlap(output.data(), output.size(), call.in.data, sends ? bytes : 0);
    };
    if (next > channel_.tuning().buffer || std::ranges::any_of(state_.outputs, writes_input)) {
      return false;
    }
    const Piggyback::Descriptor descriptor = {
        call.signature.word(), static_cast<std::uint32_t>(longest_segment(call)), site.line()};
    std::byte* const at = channel_.next_buffer(next) + end_;
    std::memcpy(at, &descriptor, sizeof descriptor);
    if (sends) copy_bytes(at + sizeof descriptor, call.in.data, bytes);
    state_.calls.push_back({descriptor, end_});
    state_.outputs.push_back(output_of(call));
    end_ = next;
    return true;
  }

  Channel& channel_;
  Piggyback& state_;
  std::size_t end_;
};

}  // namespace

void offer_piggyback(Channel& channel, const Call& first, const CallSequence& calls,
                     const StateMachine& machine) {
  const bool has_queue = calls.only_lists_calls() && channel.queue()->may_have_waiting_tasks();
  if ((calls.upcoming().empty() && !has_queue) || !can_share_round(channel, first)) return;
  Piggyback& state = channel.piggyback;
  Offer offer(channel, first);
  if (offer.add(calls.upcoming(), calls.site) && has_queue) {
    std::size_t tasks = 0;
    const auto add = [&](const CallSequence& next) {
      return tasks++ < state.task_limit && next.only_lists_calls() && !next.upcoming().empty() &&
             buffers_are_intact(next.upcoming().front().guard) &&
             offer.add(next.upcoming(), next.site);
    };
    channel.transport().runtime().scheduler().visit_queued_behind(machine, add);
  }
  if (state.calls.empty()) return;
  channel.next_header().offer = {channel.rounds() + 1, state.calls.size()};
}

void agree_on_piggyback(Channel& channel) {
  Piggyback& state = channel.piggyback;
  if (state.calls.empty()) return;
  std::size_t agreed = state.calls.size();
  for (int rank = 0; rank < channel.size() && agreed > 0; ++rank) {
    if (rank == channel.rank()) continue;
    const Header::Offer& offer = channel.header(rank).offer;
    const std::size_t both = offer.round == channel.rounds() ? std::min(agreed, offer.calls) : 0;
    const auto is_alike = [&](const Piggyback::Entry& own) {
      return std::memcmp(channel.buffer(rank) + own.offset, &own.descriptor,
                         sizeof own.descriptor) == 0;
    };
    agreed = 0;
    while (agreed < both && is_alike(state.calls[agreed])) ++agreed;
  }
  // A rank that is far ahead of a peer would otherwise copy its whole queue in every round.
  state.task_limit = 2 * agreed + 1;
  state.calls.resize(agreed);
}

bool finish_if_piggybacked(Channel& channel, const Call& call) {
  Piggyback& state = channel.piggyback;
  if (state.calls.empty()) return false;
  const Piggyback::Entry entry = state.calls[state.finished];
  const std::size_t count = longest_segment(call);
  if (++state.finished == state.calls.size()) {
    state.calls.clear();
    state.finished = 0;
  }
  channel.log_start(call, count);
  const std::size_t segment = input_is_per_peer(call.signature.op) ? channel.rank() : 0;
  const std::size_t at =
      entry.offset + sizeof entry.descriptor + segment * longest_segment_bytes(call);
  write_small_output(channel, call, call.signature, channel.size(), count,
                     [&](int rank) { return channel.buffer(rank) + at; });
  return true;
}

}  // namespace stretto::detail
