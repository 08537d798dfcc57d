#include "kernels/splitter.h"

#include <algorithm>

#include "base/numbers.h"

namespace stretto::detail {
namespace {

thread_local bool may_split = true;

}  // namespace

void Splitter::never_split_on_this_thread() { may_split = false; }

int Splitter::parts_for(std::size_t bytes) const {
  if (cores_ == 1 || !parallel_.threads || !parallel_.run || !may_split) return 1;
  const auto threads = static_cast<std::size_t>(std::clamp(parallel_.threads(), 1, cores_));
  return static_cast<int>(std::min(threads, bytes / grain_bytes_));
}

void Splitter::split(int parts, std::size_t count,
                     const std::function<void(std::size_t, std::size_t)>& body) const {
  const std::size_t share = round_up(divide_up(count, parts), kLineBytes);
  parallel_.run(parts, [&](int part) {
    const std::size_t begin = share * part;
    if (begin < count) body(begin, std::min(begin + share, count));
  });
}

}  // namespace stretto::detail
