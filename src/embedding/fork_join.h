#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kernels/rows.h"

namespace stretto::detail::embedding {

// Some consecutive sums of a RowSums, and the rows that they add up.
struct SumRange {
  std::size_t first_sum = 0;
  std::size_t sums = 0;
  std::size_t first_row = 0;
  std::size_t rows = 0;

  RowSums of(const RowSums& all) const {
    return {all.lengths.subspan(first_sum, sums), all.rows.subspan(first_row, rows),
            all.weights == nullptr ? nullptr : all.weights + first_row, all.width};
  }
};

// Runs independent jobs on several threads. No two jobs write the same number, and no sum is
// divided between jobs, so the bits of the results do not depend on the threads.
//
// It starts threads of its own, which end with the work. PyTorch's would form a second OpenMP team
// on a thread of Stretto's, and that team would then spin beside the model's.
class ForkJoin {
 public:
  // `floats` estimates how many numbers the job reads.
  void add(std::size_t floats, std::function<void()> job);
  // Adds jobs for ranges that together make up the sums with these lengths.
  void add_sums(std::span<const std::uint32_t> lengths, std::size_t width,
                const std::function<void(const SumRange&)>& job);

  // Uses at most `threads` threads, the calling one included. It rethrows a job's exception.
  void run(int threads);

 private:
  std::vector<std::function<void()>> jobs_;
  std::size_t floats_ = 0;
};

}  // namespace stretto::detail::embedding
