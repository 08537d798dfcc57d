// Counts the work of one rank as the group grows. The ranks are threads, and get the thresholds of
// a machine with a core for each, so the counts hold for such a machine whatever this one is.
#include <cstdio>
#include <thread>
#include <vector>

#include "comm/group_access.h"
#include "support/ranks.h"
#include "transport/shm/channel.h"

namespace {

using namespace stretto;

void assume_a_core_for_each_rank(detail::Tuning& tuning, int size) {
  detail::RankResources resources = {.machine = detail::Machine::read()};
  resources.machine.cpus.set();
  resources.machine.quota_cpus = 0;
  tuning = detail::Tuning::derive(std::vector(size, resources));
  tuning.oversubscription = detail::Oversubscription::kCpus;  // This changes only how they wait.
}

detail::WorkCounters count_all_reduce(int size, std::size_t bytes) {
  detail::WorkCounters counters;
  test::run_ranks({.size = size}, [&](test::Rank& rank) {
    const auto communicator =
        detail::Communicator::join({.rank = rank.rank,
                                    .size = size,
                                    .options = {.name = "counted"},
                                    .runtime = [&]() -> detail::Runtime& { return rank.runtime; },
                                    .adjust_tuning = assume_a_core_for_each_rank},
                                   rank.store);
    std::vector<float> data(bytes / sizeof(float));
    detail::GroupAccess::wrap(communicator).all_reduce(data, data, {}, async()).wait();
    if (rank.rank == 0) counters = communicator->current_channel().counters;
  });
  return counters;
}

}  // namespace

int main() try {
  std::printf("%10s %6s %22s %7s %18s\n", "all_reduce", "ranks", "bytes read per byte", "rounds",
              "header lines read");
  for (const std::size_t bytes : {std::size_t{64}, 16 * detail::kMiB}) {
    for (int size = 2; size <= 64; size *= 2) {
      const detail::WorkCounters counters = count_all_reduce(size, bytes);
      std::printf("%8zu B %6d %22.2f %7lu %18lu\n", bytes, size,
                  static_cast<double>(counters.bytes_read) / static_cast<double>(bytes),
                  counters.rounds, counters.rounds * (size - 1));
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
