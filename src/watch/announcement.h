#pragma once

#include <pthread.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "call/call.h"
#include "call/check.h"

namespace stretto::detail::watch {

// A call that another backend is about to get.
struct Announcement {
  Signature signature;         // Its root or peer is a group rank.
  std::uint64_t count = 0;     // For messages: the elements of its longest segment.
  std::uint64_t sizes = 0;     // A hash of all the sizes on which the ranks must agree.
  std::uint64_t dtypes = 0;    // A hash of the dtypes of its tensors.
  std::uint64_t in_total = 0;  // The elements of the whole input and output, for the record.
  std::uint64_t out_total = 0;
  std::vector<std::uint64_t> in_splits = {};  // They are empty if all are equal, or are unknown.
  std::vector<std::uint64_t> out_splits = {};
  bool has_unknown_splits = false;
  // An all-to-all's counts by peer, if they are to be compared. Then all ranks must give theirs.
  std::vector<Counts> counts = {};

  Site site;
  bool is_blocking = false;
  bool is_on_device = false;
  std::uint64_t stream = 0;  // See CallView::stream.
  std::uint64_t batch = 0;   // See CallView::batch.
  pthread_t thread = {};     // The thread of the program's that has caused the call.
  // Whether that thread has not returned from the call yet. Any thread may ask.
  std::function<bool()> is_in_progress = {};
};

}  // namespace stretto::detail::watch
