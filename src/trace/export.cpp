// The exports that are programs for other people's replayers and simulators.

#include "trace/export.h"

#include "base/text.h"
#include "trace/disagreement.h"
#include "trace/json.h"
#include "trace/protobuf.h"

namespace stretto::detail::trace {
namespace {

// The field numbers and enumerations are those of et_def.proto.
Proto chakra_attribute(std::string_view name, int field, std::uint64_t value) {
  return Proto().text(1, name).number(field, value);
}

void describe_to_chakra(Proto& node, const Trace& trace, int rank, const Entry& entry) {
  constexpr int kInt32 = 7;
  constexpr int kInt64 = 9;
  constexpr std::array kCollectiveTypes = {9, 0, 1, 7, 5, 4, 3, 2, 6};  // In the order of Op.
  const Op op = entry.op();
  const GroupInfo& group = trace.group_of(entry.channel);
  node.text(2, name_of(op)).number(3, op == Op::kSend ? 5 : op == Op::kRecv ? 6 : 7);
  node.message(10, chakra_attribute("is_cpu_op", 27, 0))
      .message(10, chakra_attribute(
                       "comm_size", kInt64,
                       (entry.in > 0 ? entry.in : entry.out) * size_of(entry.signature.dtype)))
      .message(10, Proto().text(1, "pg_name").text(29, cat(trace.channels[entry.channel].group)))
      .message(10, Proto().text(1, "pg_desc").text(29, group.name))
      .message(10, Proto().text(1, "dtype").text(29, name_of(entry.signature.dtype)));
  if (!is_transfer(op)) {
    node.message(10, chakra_attribute("comm_type", kInt64,
                                      kCollectiveTypes.at(static_cast<std::size_t>(op))));
    return;
  }
  const std::int64_t peer = entry.signature.root >= 0 ? group.ranks[entry.signature.root] : -1;
  node.message(10, chakra_attribute("comm_src", kInt32, op == Op::kSend ? rank : peer))
      .message(10, chakra_attribute("comm_dst", kInt32, op == Op::kSend ? peer : rank))
      .message(10, chakra_attribute("comm_tag", kInt32, entry.tag));
}

// PARAM knows few dtypes; the others become one of the same size, or bytes.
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

void describe_to_param(JsonOut& out, const Trace& trace, Party party) {
  const Entry& entry = *party.entry;
  const GroupInfo& group = trace.group_of(entry.channel);
  const Lists& lists = party.rank->lists_of(entry);
  const Op op = entry.op();
  const bool uneven = op == Op::kAllToAll && (!lists.in_splits.empty() ||
                                              !lists.out_splits.empty() || entry.in != entry.out);
  const bool blocks = entry.has(Entry::kBlocking);
  out.members("comms",
              uneven ? "all_to_allv" : cat(is_transfer(op) && !blocks ? "i" : "", name_of(op)),
              "markers", std::vector(lists.label.empty() ? 0 : 1, lists.label));
  if (op == Op::kBarrier) return;
  const auto [dtype, scale] = param_dtype(entry.signature.dtype);
  const std::uint64_t piece = entry.piece(group.ranks.size()) * scale;
  const std::uint64_t whole = piece * group.ranks.size();
  const bool rooted = from_root(op) || to_root(op) || is_transfer(op);
  out.members("dtype", dtype, "in_msg_size",
              !rooted     ? entry.in * scale
              : deals(op) ? whole
                          : piece,
              "out_msg_size",
              !rooted        ? entry.out * scale
              : collects(op) ? whole
                             : piece);
  const int other = group.ranks[std::max(entry.signature.root, 0)];
  const int own = party.rank->rank;
  if (is_transfer(op)) {
    out.members("src_rank", op == Op::kSend ? own : other, "dst_rank",
                op == Op::kSend ? other : own, "use_batch", false);
  } else if (rooted) {
    out.members("root", other);
  }
  if (!uneven) return;
  std::vector<std::uint64_t> given;
  std::vector<std::uint64_t> taken;
  for (int place = 0; place < std::ssize(group.ranks); ++place) {
    given.push_back(given_to(trace, party, place) * scale);
    taken.push_back(taken_from(trace, party, place) * scale);
  }
  out.members("in_split", given, "out_split", taken);
}

}  // namespace

std::vector<Moment> moments_of(const std::deque<Entry>& calls) {
  std::vector<Moment> moments;
  Time latest = 0;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    latest = std::max(latest, calls[i].issued);
    moments.push_back({latest, false, i});
    if (calls[i].waited != 0) moments.push_back({std::max(latest, calls[i].waited), true, i});
  }
  std::ranges::stable_sort(moments, {}, &Moment::time);
  return moments;
}

// The time between calls becomes compute nodes, which depend on the calls that were waited for.
std::string to_chakra(const Trace& trace, int rank) {
  const std::deque<Entry>& calls = trace.ranks.at(rank).calls;
  const Time origin = trace.span().begin;
  const auto micros = [&](Time span) { return trace.timed() ? std::max<Time>(span, 0) / 1000 : 0; };
  Proto file;
  file.framed(Proto().text(1, "0.0.4").bytes);
  std::uint64_t nodes = 0;
  std::vector<std::uint64_t> ids(calls.size());
  std::map<std::uint32_t, std::uint64_t> last_on_channel;
  std::vector<std::uint64_t> behind;  // What the program's next step follows.
  Time now = calls.empty() ? 0 : calls[0].issued;
  const auto new_node = [&](Time begin, Time end) {
    Proto node =
        Proto().number(1, ++nodes).number(6, micros(begin - origin)).number(7, micros(end - begin));
    for (const std::uint64_t id : behind) node.number(5, id);
    return node;
  };
  for (const auto& [time, is_wait, index] : moments_of(calls)) {
    const Entry& entry = calls[index];
    if (micros(time - now) > 0 || behind.size() > 8) {
      file.framed(new_node(now, time)
                      .text(2, "compute")
                      .number(3, 4)
                      .message(10, chakra_attribute("is_cpu_op", 27, 0))
                      .bytes);
      behind = {nodes};
    }
    now = std::max({now, time, is_wait ? entry.finished : 0});
    if (is_wait) {
      behind.push_back(ids[index]);
      continue;
    }
    Proto node = new_node(entry.started != 0 ? entry.started : entry.issued, entry.finished);
    ids[index] = nodes;
    const std::uint64_t before =
        is_transfer(entry.op()) ? 0 : std::exchange(last_on_channel[entry.channel], nodes);
    if (before != 0 && std::ranges::count(behind, before) == 0) node.number(5, before);
    describe_to_chakra(node, trace, rank, entry);
    file.framed(node.bytes);
  }
  return file.bytes;
}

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
    for (const auto& [time, is_wait, index] : moments_of(own.calls)) {
      const Entry& entry = own.calls[index];
      out.object(
          [&, is_wait = is_wait] {
            is_wait ? out.members("comms", "wait") : describe_to_param(out, trace, {&own, &entry});
          },
          "req", index, "pg_id", trace.channels[entry.channel].group, "world_size",
          trace.group_of(entry.channel).ranks.size(), "startTime_ns",
          trace.timed() ? time - origin : 0);
    }
  });
  return out.text();
}

}  // namespace stretto::detail::trace
