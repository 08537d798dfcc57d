#include "collectives/header_only.h"

#include "base/errors.h"

namespace stretto::detail {

std::string describe_streams(const std::string& call, const std::vector<int>& global_ranks,
                             const std::function<std::string_view(int rank)>& name) {
  const auto where = [&](int rank) {
    return name(rank).empty() ? "no stream" : "the stream " + quote(name(rank));
  };
  for (int rank = 1; rank < std::ssize(global_ranks); ++rank) {
    if (name(rank) == name(0)) continue;
    return cat("rank ", global_ranks[rank], " called ", call, " on ", where(rank), ", but rank ",
               global_ranks[0], " on ", where(0),
               ". Ranks must issue a group's CUDA calls in one order.");
  }
  return "";
}

void HeaderOnlyCollective::stage(std::size_t /*round*/) {
  channel_.next_header().choices = 0;
  new (channel_.next_buffer(sizeof(StreamName))) StreamName(device_stream_of(call_));
}

bool HeaderOnlyCollective::collect(std::size_t /*round*/) {
  // Of two ranks, the other may already be writing over this one's buffer.
  const StreamName own(device_stream_of(call_));
  const auto name = [&](int rank) {
    if (rank == channel_.rank()) return own.view();
    return reinterpret_cast<const StreamName*>(channel_.buffer(rank))->view();
  };
  GroupState& members = channel_.members();
  for (int rank = 1; rank < channel_.size(); ++rank) {
    if (name(rank) == name(0)) continue;
    const std::string call = describe(members.global(call_.signature), longest_segment(call_));
    throw members.fail(
        {ErrorKind::kMismatch, cat(channel_.name(), ", call ", channel_.calls, ": ",
                                   describe_streams(call, members.global_ranks(), name))});
  }
  return true;
}

}  // namespace stretto::detail
