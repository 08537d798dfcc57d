// stretto_soak CALLS KILLS [SEED]: random programs in real processes, then kills at random moments.
#include <algorithm>
#include <csignal>
#include <iostream>
#include <random>
#include <thread>

#include "sched/runtime.h"
#include "support/processes.h"
#include "support/random_program.h"

namespace stretto::test {
namespace {

using detail::cat;
using detail::Clock;

void soak_calls(std::uint64_t total, std::mt19937_64& random) {
  for (std::uint64_t done = 0; done < total;) {
    // Most calls go to two ranks, which race in earnest even on two cores.
    const int size = random() % 2 == 0 ? 2 : 3 + static_cast<int>(random() % 4);
    const World world = {.size = size, .tiny = random() % 4 != 0};
    const RandomProgram program = {
        .seed = random() >> 16,
        .calls = std::min<std::uint64_t>(total - done, size == 2 ? 200000 : 10000),
        .long_delay_odds = 5000};
    Processes ranks(size, [&](Store& store, int number) {
      detail::Runtime runtime;
      Rank rank(runtime, store, number, world);
      run_random_program(rank, program);
      return "done";
    });
    for (int rank = 0; rank < size; ++rank) {
      const std::string report = ranks.report(rank);
      if (report != "done")
        throw std::runtime_error(cat("seed ", program.seed, ", ", size, " ranks: ", report));
    }
    done += program.calls;
    std::cout << "\r" << done << " calls" << std::flush;
  }
  std::cout << ", no wrong value and no hang\n";
}

// Returns how long the slowest survivor took to name the victim.
std::chrono::duration<double, std::milli> kill_one(std::mt19937_64& random) {
  const World world = {.size = 2 + static_cast<int>(random() % 3), .tiny = random() % 2 == 0};
  const RandomProgram program = {.seed = random() >> 16, .calls = ~0ULL, .subgroups = false};
  const int victim = static_cast<int>(random() % world.size);
  Processes ranks(world.size, [&](Store& store, int number) {
    detail::Runtime runtime;
    Rank rank(runtime, store, number, world);
    store.set(cat("met ", number), "");
    const Error error = error_of([&] { run_random_program(rank, program); });
    return cat(Clock::now().time_since_epoch().count(), " ", error.what());
  });
  for (int rank = 0; rank < world.size; ++rank) ranks.await(cat("met ", rank));
  std::this_thread::sleep_for(std::chrono::microseconds(random() % 10000));
  const auto killed = Clock::now().time_since_epoch();
  ranks.signal(victim, SIGKILL);
  Clock::duration slowest{};
  for (int rank = 0; rank < world.size; ++rank) {
    const std::string report = ranks.report(rank);
    if (rank == victim) continue;
    if (report.find(cat("rank ", victim, " died")) == std::string::npos) {
      throw std::runtime_error(cat("seed ", program.seed, ", victim ", victim, ": ", report));
    }
    slowest = std::max(slowest, Clock::duration(std::stoll(report)) - killed);
  }
  return slowest;
}

void soak_kills(std::uint64_t total, std::mt19937_64& random) {
  std::vector<double> delays;
  while (delays.size() < total) {
    delays.push_back(kill_one(random).count());
    std::cout << "\r" << delays.size() << " kills" << std::flush;
  }
  if (delays.empty()) return;
  std::ranges::sort(delays);
  std::cout << ", each named by every survivor after " << delays[total / 2]
            << " ms (median) and at most " << delays.back() << " ms\n";
}

}  // namespace
}  // namespace stretto::test

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  std::mt19937_64 random(argc > 3 ? std::stoull(words[3]) : 1);
  stretto::test::soak_calls(std::stoull(words.at(1)), random);
  stretto::test::soak_kills(std::stoull(words.at(2)), random);
} catch (const std::exception& error) {
  std::cerr << "\nFAILED: " << error.what() << "\n";
  return 1;
}
