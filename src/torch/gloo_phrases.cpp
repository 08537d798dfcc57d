#include "torch/gloo_phrases.h"

#include "base/text.h"

namespace stretto::adapter {
namespace {

constexpr const char* kInGloosWords = "\nIn Gloo's words: ";

}  // namespace

std::string gloo_on_barrier(const detail::Failure& failure) {
  if (failure.kind != ErrorKind::kTimeout) return "";
  return detail::cat(kInGloosWords, "Timed out waiting for the barrier.");
}

// Gloo's rank 0 collects the other ranks, and is the only one that names those that are missing.
std::string gloo_on_monitored_barrier(const detail::Failure& failure, int rank, bool wait_all_ranks,
                                      std::chrono::milliseconds limit) {
  using detail::cat;
  if (rank != 0) {
    return cat(kInGloosWords, "Rank ", rank,
               " successfully reached monitoredBarrier, but received errors while waiting for "
               "send/recv from rank 0.");
  }
  std::vector<int> missing = failure.ranks;
  std::erase(missing, 0);
  if (limit.count() == 0 || missing.empty()) {
    if (failure.kind != ErrorKind::kTimeout) return "";
    return cat(kInGloosWords, "Rank 0 timed out in monitoredBarrier after ", limit.count(), " ms.");
  }
  std::string ranks = cat(wait_all_ranks ? "Ranks " : "Rank ", missing[0]);
  for (std::size_t i = 1; wait_all_ranks && i < missing.size(); ++i) ranks += cat(", ", missing[i]);
  return cat(kInGloosWords, ranks, " failed to pass monitoredBarrier in ", limit.count(), " ms.");
}

}  // namespace stretto::adapter
