// What a rank needs under UCX as the pretend hosts grow, and how soon all name a death.

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <sstream>
#include <vector>

#include "base/clock.h"
#include "base/text.h"
#include "support/processes.h"
#include "support/setting.h"

namespace stretto::test {
namespace {

using detail::cat;

class CountingStore final : public Store {
 public:
  explicit CountingStore(Store& store) : store_(store) {}

  void set(const std::string& key, const std::string& value) override {
    ++calls;
    store_.set(key, value);
  }
  std::optional<std::string> get(const std::string& key) override {
    ++calls;
    return store_.get(key);
  }

  int calls = 0;

 private:
  Store& store_;
};

std::int64_t now_in_milliseconds() { return detail::time_on(CLOCK_MONOTONIC).count() / 1'000'000; }

std::int64_t peak_kib() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss;
}

// Returns the five figures of a row. The last rank dies instead.
std::string be_a_rank(Store& store, int rank, int size) {
  std::vector<float> data(std::size_t{4} << 20);
  const std::int64_t kib_before = peak_kib();
  CountingStore counting(store);
  Group world(counting, rank, size);
  for (const std::size_t count : {std::size_t{2}, std::size_t{1} << 14, data.size()}) {
    std::ranges::fill(data, 1);
    const Buffer part(data.data(), count, DType::kFloat32);
    world.all_reduce(part, part);
    if (std::ranges::count(data, size) != static_cast<int>(count)) return "wrong result";
  }
  const std::string counts = cat(count_tcp_connections(), " ", count_threads(), " ", counting.calls,
                                 " ", (peak_kib() - kib_before) / 1024, " ");
  try {
    world.barrier();
    if (rank == size - 1) {
      store.set("death", cat(now_in_milliseconds()));
      raise(SIGKILL);
    }
    world.barrier();
  } catch (const Error& error) {
    const std::string message = error.what();
    if (message.find(cat("rank ", size - 1, " died")) == std::string::npos) return message;
  }
  return cat(counts, now_in_milliseconds() - std::stoll(store.get("death").value_or("0")));
}

bool print_row(int size) {
  const Setting hosts("STRETTO_PRETEND_HOSTS", a_host_each(size).c_str());
  const Setting engine("STRETTO_NETWORK", "ucx");
  Processes ranks(size, [&](Store& store, int rank) { return be_a_rank(store, rank, size); });
  std::array<std::int64_t, 5> largest{};
  for (int rank = 0; rank < size - 1; ++rank) {
    std::istringstream report(ranks.report(rank));
    for (std::int64_t& column : largest) {
      std::int64_t value = 0;
      report >> value;
      column = std::max(column, value);
    }
    if (!report) {
      std::printf("%d hosts: rank %d: %s\n", size, rank, report.str().c_str());
      return false;
    }
  }
  std::printf("%5d", size);
  for (const std::int64_t value : largest) std::printf("%16s", cat(value).c_str());
  std::printf("\n");
  return true;
}

}  // namespace
}  // namespace stretto::test

int main() {
  std::printf("\nThe most of any rank, after all-reduces of 8 B, 64 KiB and 16 MiB on UCX\n");
  std::printf(
      "hosts     connections         threads     store calls      memory MiB   death seen ms\n");
  for (const int size : {2, 4, 8, 16, 32, 64, 100, 128}) {
    if (!stretto::test::print_row(size)) return 1;
  }
}
