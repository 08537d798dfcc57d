// The export for PARAM's replayer.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "trace/disagreement.h"
#include "trace/export.h"
#include "trace/json_out.h"

namespace stretto::detail::trace {
namespace {

// Returns PARAM's name for a dtype, and the factor for counts of elements. PARAM knows few dtypes,
// so the others are written as bytes.
std::pair<const char*, std::size_t> param_dtype(DType dtype) {
  using enum DType;
  for (const auto& [known, name] : {std::pair(kInt8, "int8"),
                                    {kUInt8, "uint8"},
                                    {kInt16, "short"},
                                    {kInt32, "int32"},
                                    {kInt64, "long"},
                                    {kBool, "bool"},
                                    {kFloat16, "float16"},
                                    {kBFloat16, "bfloat16"},
                                    {kFloat32, "float32"},
                                    {kFloat64, "float64"}}) {
    if (known == dtype) return {name, 1};
  }
  return {"uint8", size_of(dtype)};
}

void describe_to_param(JsonOut& out, const Trace& trace, RankCall participant) {
  const Entry& entry = *participant.entry;
  const TracedGroup& group = trace.group_of(entry.channel);
  const CallDetails& details = participant.rank->details_of(entry);
  const Op op = entry.op();
  const bool uneven = op == Op::kAllToAll && (!details.in_splits.empty() ||
                                              !details.out_splits.empty() || entry.in != entry.out);
  const bool blocking = entry.has(Entry::kBlocking);
  std::string name(name_of(op));
  if (is_transfer(op) && !blocking) name = "i" + name;
  if (uneven) name = "all_to_allv";
  std::vector<std::string> markers;
  if (!details.label.empty()) markers.push_back(details.label);
  out.members("comms", name, "markers", markers);
  if (op == Op::kBarrier) return;
  const auto [dtype, scale] = param_dtype(entry.signature.dtype);
  const std::uint64_t count_per_peer = entry.count_per_peer(group.ranks.size()) * scale;
  const std::uint64_t whole = count_per_peer * group.ranks.size();
  const bool rooted = has_root(op) || is_transfer(op);
  std::uint64_t in_count = entry.in * scale;
  std::uint64_t out_count = entry.out * scale;
  if (rooted) {
    // PARAM wants the same sizes on every rank, although only the root has both buffers.
    in_count = input_is_per_peer(op) ? whole : count_per_peer;
    out_count = output_is_per_peer(op) ? whole : count_per_peer;
  }
  out.members("dtype", dtype, "in_msg_size", in_count, "out_msg_size", out_count);
  const int other = group.ranks[std::max(entry.signature.root, 0)];
  const int own = participant.rank->rank;
  if (is_transfer(op)) {
    out.members("src_rank", op == Op::kSend ? own : other, "dst_rank",
                op == Op::kSend ? other : own, "use_batch", false);
  } else if (rooted) {
    out.members("root", other);
  }
  if (!uneven) return;
  std::vector<std::uint64_t> send_counts;
  std::vector<std::uint64_t> recv_counts;
  for (int group_rank = 0; group_rank < std::ssize(group.ranks); ++group_rank) {
    send_counts.push_back(send_count(trace, participant, group_rank) * scale);
    recv_counts.push_back(recv_count(trace, participant, group_rank) * scale);
  }
  out.members("in_split", send_counts, "out_split", recv_counts);
}

}  // namespace

std::string to_param(const Trace& trace, int rank) {
  const RankTrace& own = trace.ranks.at(rank);
  const Time origin = trace.span().begin;
  JsonOut out;
  out.array([&] {
    // PARAM makes every group on every rank.
    for (std::size_t id = 0; id < trace.groups.size(); ++id) {
      out.object("comms", "init", "pg_id", id, "global_ranks", trace.groups[id].ranks, "world_size",
                 trace.groups[id].ranks.size());
    }
    for (const auto& [time, is_wait, index] : program_events(own.calls)) {
      const Entry& entry = own.calls[index];
      if (entry.has(Entry::kNoOp)) continue;
      out.object(
          [&, is_wait = is_wait] {
            if (is_wait) {
              out.members("comms", "wait");
            } else {
              describe_to_param(out, trace, {&own, &entry});
            }
          },
          "req", index, "pg_id", trace.channels[entry.channel].group, "world_size",
          trace.group_of(entry.channel).ranks.size(), "startTime_ns",
          trace.timed() ? time - origin : 0);
    }
  });
  return out.text();
}

}  // namespace stretto::detail::trace
