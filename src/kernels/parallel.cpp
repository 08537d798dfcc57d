#include "kernels/parallel.h"

#include <algorithm>

#include "base/clock.h"
#include "base/numbers.h"

namespace stretto::detail {
namespace {

thread_local bool may_split = true;

}  // namespace

ParallelKernels::SingleThreaded::SingleThreaded() : could_split_(std::exchange(may_split, false)) {}

ParallelKernels::SingleThreaded::~SingleThreaded() { may_split = could_split_; }

void ParallelKernels::in_parts(std::size_t bytes,
                               const std::function<void(std::size_t, std::size_t)>& body) const {
  const int parts = parts_for(bytes);
  if (parts <= 1) return body(0, bytes);
  split(parts, bytes, body);
}

void ParallelKernels::copy(std::byte* to, const std::byte* from, std::size_t bytes,
                           Bypass& bypass) const {
  if (bytes < grain_bytes_ / 4) return copy_bytes(to, from, bytes);
  const bool bypasses = bypass.wanted();
  const Clock::time_point start = Clock::now();
  if (!bypasses) {
    copy(to, from, bytes);
  } else {
    in_parts(bytes, [&](std::size_t begin, std::size_t end) {
      copy_past_cache(to + begin, from + begin, end - begin);
    });
  }
  const std::chrono::duration<double> spent = Clock::now() - start;
  bypass.learn(bypasses, spent.count() / static_cast<double>(bytes));
}

int ParallelKernels::parts_for(std::size_t bytes) const {
  if (cores_ == 1 || !parallel_.threads || !parallel_.run || !may_split) return 1;
  const auto threads = static_cast<std::size_t>(std::clamp(parallel_.threads(), 1, cores_));
  return static_cast<int>(std::min(threads, bytes / grain_bytes_));
}

void ParallelKernels::split(int parts, std::size_t count,
                            const std::function<void(std::size_t, std::size_t)>& body) const {
  const std::size_t share = round_up(divide_up(count, parts), kCacheLineBytes);
  parallel_.run(parts, [&](int part) {
    const std::size_t begin = share * part;
    if (begin < count) body(begin, std::min(begin + share, count));
  });
}

}  // namespace stretto::detail
