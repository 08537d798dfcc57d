#include "transport/tuning.h"

#include <bit>
#include <limits>
#include <map>

namespace stretto::detail {
namespace {

// A channel's two buffers and its header page stay under 8 MiB, and so do a rank's rings.
constexpr std::size_t kLargestBuffer = 4 * kMiB - 64 * kKiB;
constexpr std::size_t kAllRings = 4 * kMiB;

struct CpuBudget {
  Oversubscription oversubscription;
  int cores;
};

CpuBudget cpu_budget_of(std::span<const RankResources> ranks) {
  decltype(Machine::cpus) mask;
  std::map<std::uint64_t, int> ranks_in_cgroup;
  for (const RankResources& rank : ranks) {
    mask |= rank.machine.cpus;
    if (rank.machine.quota_cpus > 0) ++ranks_in_cgroup[rank.machine.quota_cgroup];
  }
  const auto size = static_cast<double>(ranks.size());
  const auto cpus = static_cast<double>(mask.count());
  double share = cpus / size;
  for (const RankResources& rank : ranks) {
    if (rank.machine.quota_cpus == 0) continue;
    const double sharers = ranks_in_cgroup[rank.machine.quota_cgroup];
    if (rank.machine.quota_cpus < std::min(sharers, cpus)) return {Oversubscription::kQuota, 1};
    share = std::min(share, rank.machine.quota_cpus / sharers);
  }
  if (cpus < size) return {Oversubscription::kCpus, 1};
  return {Oversubscription::kNone, static_cast<int>(share)};
}

}  // namespace

Tuning Tuning::derive(std::span<const RankResources> ranks) {
  const std::size_t size = ranks.size();
  std::size_t l2 = std::numeric_limits<std::size_t>::max();
  const CpuBudget budget = cpu_budget_of(ranks);
  int threads = budget.cores;
  for (const RankResources& rank : ranks) {
    l2 = std::min(l2, rank.machine.l2_bytes);
    threads = std::min(threads, std::max(rank.threads, 1));
  }
  Tuning table = {.oversubscription = budget.oversubscription, .cores = budget.cores};
  const bool enough_cpus = table.oversubscription == Oversubscription::kNone;

  // A round touches its chunk in the input, the output and two buffers, and all should stay in L2.
  // When ranks share CPUs, each round costs context switches, which matter more.
  const std::size_t cached = std::clamp(std::bit_floor(l2 / 8), 32 * kKiB, 256 * kKiB);
  table.chunk = std::min(enough_cpus ? cached * threads : 4 * cached, kLargestBuffer);
  table.l2 = l2;
  table.cached = l2 / 4;
  table.uncached = 16 * l2;
  table.grain = cached / 2;
  // A round reads a header from every peer, so each peer must bring enough data to pay for it.
  table.smallest_cell = 32 * kKiB;
  table.buffer = std::min(std::max(table.chunk, size * table.smallest_cell), kLargestBuffer);
  table.long_step = 4 * kMiB;
  table.smallest_step = enough_cpus ? 32 * kKiB : table.chunk;

  // With two-shot a rank reads about twice the message, and with one-shot size - 1 times the
  // message, but two-shot takes one more round. Two ranks read as much either way. With two-shot
  // each sums only half, which pays once a message takes several rounds.
  const std::size_t round_cost = enough_cpus ? 8 * kKiB : 32 * kKiB;
  table.one_shot = size <= 2 ? table.chunk : round_cost / (size - 2);
  // Zero-copy saves a copy, but costs a round.
  table.zero_copy = cached / 2;

  table.ring = std::clamp(std::bit_floor(kAllRings / size), 4 * kKiB, 4 * cached);
  table.eager = table.ring / 8;
  return table;
}

void Tuning::apply(const Crossovers& measured, std::size_t size) {
  zero_copy = std::max(zero_copy, measured.zero_copy);
  const bool is_never = measured.cross_memory == Crossovers::kNever;
  cross_memory = is_never ? Crossovers::kNever : measured.cross_memory / size;
}

std::size_t Tuning::cell(std::size_t cells) const {
  cells = std::max<std::size_t>(cells, 1);
  return round_down(std::min(std::max(chunk / cells, smallest_cell), buffer / cells),
                    kCacheLineBytes);
}

}  // namespace stretto::detail
