// Counts the work of one rank as the group grows. The ranks are threads, and get the thresholds of
// a machine with a core for each, so the counts hold for such a machine whatever this one is.
#include <cstdio>
#include <thread>
#include <vector>

#include "collectives/host_communicator.h"
#include "comm/create_group.h"
#include "support/ranks.h"

namespace {

using namespace stretto;

detail::WorkCounters tally_all_reduce(int size, std::size_t bytes) {
  detail::RankResources means = {.machine = detail::Machine::read()};
  means.machine.cpus.set();
  means.machine.quota_cpus = 0;
  detail::Tuning tuning = detail::Tuning::derive(std::vector(size, means));
  tuning.oversubscription = detail::Oversubscription::kCpus;  // Only how they wait.
  detail::WorkCounters counters;
  test::run_ranks({.size = size}, [&](test::Rank& rank) {
    const auto communicator = detail::join({.runtime = &rank.runtime,
                                            .rank = rank.rank,
                                            .size = size,
                                            .options = {.name = "counted"},
                                            .store = &rank.store,
                                            .tuning = &tuning});
    std::vector<float> data(bytes / sizeof(float));
    detail::GroupAccess::wrap(communicator).all_reduce(data, data, {}, async()).wait();
    if (rank.rank == 0)
      counters = dynamic_cast<detail::HostCommunicator&>(*communicator).counters();
  });
  return counters;
}

}  // namespace

int main() try {
  std::printf("%10s %6s %22s %7s %18s\n", "all_reduce", "ranks", "bytes read per byte", "rounds",
              "header lines read");
  for (const std::size_t bytes : {std::size_t{64}, 16 * detail::kMiB}) {
    for (int size = 2; size <= 64; size *= 2) {
      const detail::WorkCounters counters = tally_all_reduce(size, bytes);
      std::printf("%8zu B %6d %22.2f %7lu %18lu\n", bytes, size,
                  static_cast<double>(counters.bytes_read) / static_cast<double>(bytes),
                  counters.rounds, counters.rounds * (size - 1));
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
