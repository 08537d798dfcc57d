#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "stretto/export.h"
#include "stretto/store.h"
#include "stretto/types.h"
#include "stretto/work.h"

namespace stretto {

namespace detail {
class Communicator;
struct Call;
struct GroupAccess;
}  // namespace detail

inline constexpr int kAnySource = -1;

/// Lends the caller's own threads to large copies and reductions.
struct Parallel {
  /// How many threads `run` can use now.
  std::function<int()> threads;
  /// Calls `body(i)` for each i below `count`, and returns when all have returned.
  std::function<void(int count, const std::function<void(int)>& body)> run;
};

struct GroupOptions {
  /// Appears in errors. Ranks of one group give the same name, and groups that are set up through
  /// one store at the same time need different names.
  std::string name = "world";
  /// How long a call may make no progress. Zero means for ever.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  Parallel parallel = {};
};

/// One rank's handle to a set of ranks. Every rank makes the same collective calls in the same
/// order on each stream. Any thread may call. Inputs may overlap outputs. Failures throw Error.
class STRETTO_API Group {
 public:
  /// Blocks until all ranks have arrived.
  Group(Store& store, int rank, int size, const GroupOptions& options = {});
  /// Gives unfinished calls a moment to finish, and cancels the rest. Waits for no idle rank.
  ~Group();
  Group(Group&&) noexcept;
  Group& operator=(Group&&) noexcept;

  /// The group of these ranks, numbered in this order. Only they call it.
  Group subgroup(const std::vector<int>& ranks, const std::string& name);

  /// The group of the ranks that have not been lost, in their old order. They all call it, and all
  /// that return get the same members. If no rank was lost, it throws this group's failure.
  Group shrink();

  int rank() const;
  int size() const;

  Work all_reduce(const ConstBuffer& in, const Buffer& out, Reduction reduction = {},
                  const Launch& = {});
  /// out = the sum of all ranks' `in`, plus this rank's `residual`, in one pass.
  Work all_reduce_add(const ConstBuffer& in, const ConstBuffer& residual, const Buffer& out,
                      const Launch& = {});
  /// Only the root's `out` is used.
  Work reduce(const ConstBuffer& in, const Buffer& out, int root, Reduction reduction = {},
              const Launch& = {});
  Work broadcast(const Buffer& data, int root, const Launch& = {});

  // In the next five calls, the larger buffer (in all_to_all, each of the two) holds one equal part
  // for each rank, in rank order. Scatter and gather use that buffer only on the root.
  Work scatter(const ConstBuffer& in, const Buffer& out, int root, const Launch& = {});
  Work gather(const ConstBuffer& in, const Buffer& out, int root, const Launch& = {});
  Work all_gather(const ConstBuffer& in, const Buffer& out, const Launch& = {});
  Work reduce_scatter(const ConstBuffer& in, const Buffer& out, Reduction reduction = {},
                      const Launch& = {});
  Work all_to_all(const ConstBuffer& in, const Buffer& out, const Launch& = {});

  /// The counts are in elements, one for each rank.
  Work all_to_all(const ConstBuffer& in, std::span<const std::size_t> in_counts, const Buffer& out,
                  std::span<const std::size_t> out_counts, const Launch& = {});

  Work barrier(const Launch& = {});

  // Sends match receives by peer and tag, first in first out. Counts and dtypes must be equal.
  Work send(const ConstBuffer& in, int peer, int tag = 0, const Launch& = {});
  Work recv(const Buffer& out, int peer = kAnySource, int tag = 0, const Launch& = {});

  /// Fails the group's calls, present and future, on all ranks.
  void abort();

 private:
  friend struct detail::GroupAccess;

  explicit Group(std::shared_ptr<detail::Communicator> communicator);
  detail::Communicator& communicator() const;
  Work start(const detail::Call& call, const Launch& launch);
  Work issue(const detail::Call& call, const Launch& launch);

  std::shared_ptr<detail::Communicator> communicator_;
};

/// Uninitialised memory that the ranks on this host read directly, with no staging copy.
STRETTO_API std::shared_ptr<void> shared_memory(std::size_t bytes);

}  // namespace stretto
