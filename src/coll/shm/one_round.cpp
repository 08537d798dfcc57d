#include "coll/shm/one_round.h"

#include <array>
#include <utility>

#include "call/check.h"
#include "call/route.h"
#include "coll/shm/small_call.h"
#include "coll/shm/staging_layout.h"
#include "kernels/copy.h"
#include "sched/backoff.h"

namespace stretto::detail {
namespace {

// Of two ranks, each prefetches for writing the buffer that it is about to read, since it will
// write there next. Beyond this size, that costs more than it saves.
constexpr std::size_t kMaxClaimedBytes = kKiB;

// Knowing the operation, and that there are two ranks, lets the compiler drop most of this
// function.
template <Op kOp, bool kPair>
[[gnu::flatten]] Reached one_round(Channel& channel, const Call& call) {
  if (kPair) channel.prefetch_next_headers();
  const Signature signature = {kOp, call.signature.dtype,
                               reduces(kOp) ? call.signature.reduction : ReduceOp::kSum,
                               call.signature.flags, has_root(kOp) ? call.signature.root : 0};
  const int me = channel.rank();
  const int size = kPair ? 2 : channel.size();
  const std::size_t count = longest_segment(call);
  const std::size_t bytes = count * size_of(signature.dtype);
  if (!is_small(channel, call, kOp, size, bytes)) return Reached::kNothing;
  const StagingLayout cells(channel, signature, bytes);

  for (int rank = 0; rank < size && bytes > 0; ++rank) {
    if (rank == me || !flows(signature, me, rank)) continue;
    copy_bytes(cells.to(channel, rank, bytes), plain_segment(call.in, rank), bytes);
    if (!input_is_per_peer(kOp)) break;
  }
  std::uint64_t balance = counts_vary(kOp) ? even_balance(signature, count, me, size) : 0;
  Header& own = channel.next_header();
  own.set(call.site, /*choices=*/0);
  own.signature = signature;
  own.count = count;
  own.balance = balance;
  ++channel.calls;
  channel.post_first_round(call, count);
  if (!spin_briefly(channel.transport().runtime().oversubscription(),
                    [&] { return channel.arrived(); })) {
    return Reached::kFirstPost;
  }
  std::uint64_t differences = 0;
  std::uint32_t site_differences = 0;
  for (int rank = 0; rank < size; ++rank) {
    if (rank == me) continue;
    const Header& header = channel.header(rank);
    differences |=
        (header.signature.word() ^ signature.word()) | (header.count ^ count) | header.choices();
    site_differences |= header.site().bits() ^ call.site.bits();
    balance += header.balance;
  }
  if ((differences | balance) != 0) return Reached::kFirstPost;
  if (Site(site_differences).line() != 0) channel.note_different_lines();

  if (kPair && !cells.in_header && bytes <= kMaxClaimedBytes && flows(signature, 1 - me, me)) {
    prefetch_for_writing(cells.from(channel, 1 - me), bytes);  // It is this rank's next buffer.
  }
  write_small_output(channel, call, signature, size, count,
                     [&](int rank) { return cells.from(channel, rank); });
  return Reached::kEnd;
}

template <std::size_t... kOps>
constexpr auto make_table(std::index_sequence<kOps...> /*ops*/) {
  return std::array{std::array{&one_round<static_cast<Op>(kOps), false>,
                               &one_round<static_cast<Op>(kOps), true>}...};
}

}  // namespace

Reached try_one_round(Channel& channel, const Call& call) {
  static constexpr auto kTable =
      make_table(std::make_index_sequence<static_cast<std::size_t>(Op::kSend)>());
  if (!has_plain_arguments(call) || channel.group().error_pending() || !channel.connected()) {
    return Reached::kNothing;
  }
  return kTable[static_cast<std::size_t>(call.signature.op)][channel.size() == 2 ? 1 : 0](channel,
                                                                                          call);
}

}  // namespace stretto::detail
