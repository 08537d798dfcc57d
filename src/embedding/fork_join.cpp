#include "embedding/fork_join.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <utility>

#include "base/numbers.h"
#include "base/system.h"
#include "stretto/error.h"

namespace stretto::detail::embedding {
namespace {

// Reading this many numbers takes a few times as long as starting a thread.
constexpr std::size_t kFloatsPerThread = 1 << 18;

}  // namespace

void ForkJoin::add(std::size_t floats, std::function<void()> job) {
  floats_ += floats;
  jobs_.push_back(std::move(job));
}

void ForkJoin::add_sums(std::span<const std::uint32_t> lengths, std::size_t width,
                        const std::function<void(const SumRange&)>& job) {
  const std::size_t rows_per_job = divide_up(kFloatsPerThread, std::max<std::size_t>(width, 1));
  for (std::size_t sum = 0, row = 0; sum < lengths.size();) {
    SumRange range = {.first_sum = sum, .first_row = row};
    while (sum < lengths.size() && row < range.first_row + rows_per_job) row += lengths[sum++];
    range.sums = sum - range.first_sum;
    range.rows = row - range.first_row;
    add(range.rows * width, [job, range] { job(range); });
  }
}

void ForkJoin::run(int threads) {
  std::vector<std::exception_ptr> errors(jobs_.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t job = next++; job < jobs_.size(); job = next++) {
      try {
        jobs_[job]();
      } catch (...) {
        errors[job] = std::current_exception();
      }
    }
  };
  const std::size_t wanted =
      std::min({static_cast<std::size_t>(threads), jobs_.size(), floats_ / kFloatsPerThread});
  std::vector<std::thread> helpers;
  helpers.reserve(wanted);
  try {
    while (helpers.size() + 1 < wanted) helpers.push_back(start_thread("stretto-tables", work));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): fewer threads can do the same work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace stretto::detail::embedding
