#include "coll/shm/header_only.h"

#include <new>

#include "call/check.h"

namespace stretto::detail {

void HeaderOnlyCollective::stage(std::size_t /*round*/) {
  new (channel_.next_buffer(sizeof(StreamName))) StreamName(device_stream_of(call_));
}

bool HeaderOnlyCollective::collect(std::size_t /*round*/) {
  // Of two ranks, the other may already be writing over this one's buffer.
  const StreamName own(device_stream_of(call_));
  const auto stream = [&](int rank) {
    if (rank == channel_.rank()) return own.view();
    return reinterpret_cast<const StreamName*>(channel_.buffer(rank))->view();
  };
  const GroupState& group = channel_.group();
  const auto mismatch = compare_streams(group.describe(call_), group.global_ranks(), stream);
  if (mismatch) throw channel_.fail_with(*mismatch);
  return true;
}

}  // namespace stretto::detail
