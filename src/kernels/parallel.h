#pragma once

#include <cstddef>
#include <functional>
#include <utility>

#include "base/dtype.h"
#include "kernels/bypass.h"
#include "kernels/copy.h"
#include "kernels/reduce.h"
#include "stretto/group.h"

namespace stretto::detail {

// Runs copies and reductions, and splits large ones over the threads that the program lends.
class ParallelKernels {
 public:
  // It uses at most `cores` threads, and gives none of them less than `grain_bytes` of work.
  ParallelKernels(Parallel parallel, int cores, std::size_t grain_bytes)
      : parallel_(std::move(parallel)), cores_(cores), grain_bytes_(grain_bytes) {}

  // While it lives, the calling thread borrows no threads. If one of Stretto's own threads borrowed
  // some, OpenMP would start a second team, which would compete with the program's for the cores.
  class SingleThreaded {
   public:
    SingleThreaded();
    ~SingleThreaded();
    SingleThreaded(const SingleThreaded&) = delete;
    SingleThreaded& operator=(const SingleThreaded&) = delete;

   private:
    bool could_split_;
  };

  // Calls `body(begin, end)` for ranges that together make up `bytes`.
  void in_parts(std::size_t bytes, const std::function<void(std::size_t, std::size_t)>& body) const;

  // `cached` says that the target is likely to be in this core's cache.
  void copy(std::byte* to, const std::byte* from, std::size_t bytes, bool cached = false) const {
    const int parts = bytes < 2 * grain_bytes_ ? 1 : parts_for(bytes);
    if (parts == 1 && cached) return copy_into_cache(to, from, bytes);
    if (parts == 1) return copy_bytes(to, from, bytes);
    split(parts, bytes, [&](std::size_t begin, std::size_t end) {
      copy_bytes(to + begin, from + begin, end - begin);
    });
  }

  // Copies to a target that this core will not read soon. A copy that is too short to time uses
  // ordinary stores.
  void copy(std::byte* to, const std::byte* from, std::size_t bytes, Bypass& bypass) const;

  void reduce(DType dtype, ReduceOp op, const ReduceArgs& args, std::size_t count) const {
    const ReduceKernel kernel = reduce_kernel(dtype, op);
    const std::size_t bytes = count * size_of(dtype) * args.source_count;
    const int parts = bytes < 2 * grain_bytes_ ? 1 : parts_for(bytes);
    if (parts == 1) return kernel(args, 0, count);
    split(parts, count, [&](std::size_t begin, std::size_t end) { kernel(args, begin, end); });
  }

 private:
  int parts_for(std::size_t bytes) const;
  void split(int parts, std::size_t count,
             const std::function<void(std::size_t, std::size_t)>& body) const;

  Parallel parallel_;
  int cores_;
  std::size_t grain_bytes_;
};

}  // namespace stretto::detail
