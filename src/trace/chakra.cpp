// The export for Chakra's simulators.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/text.h"
#include "trace/export.h"
#include "trace/json_out.h"
#include "trace/protobuf.h"

namespace stretto::detail::trace {
namespace {

// The field numbers and enumerations of Chakra's et_def.proto.
namespace et {
constexpr int kMetadataVersion = 1;

constexpr int kNodeId = 1;
constexpr int kNodeName = 2;
constexpr int kNodeType = 3;
constexpr int kNodeDataDeps = 5;
constexpr int kNodeStartMicros = 6;
constexpr int kNodeDurationMicros = 7;
constexpr int kNodeInputs = 8;
constexpr int kNodeAttribute = 10;

constexpr int kInputsValues = 1;

constexpr int kAttributeName = 1;
constexpr int kAttributeInt32 = 7;
constexpr int kAttributeInt64 = 9;
constexpr int kAttributeBool = 27;
constexpr int kAttributeString = 29;

constexpr int kMetadataNode = 1;
constexpr int kComputeNode = 4;
constexpr int kSendNode = 5;
constexpr int kRecvNode = 6;
constexpr int kCollectiveNode = 7;

enum CollectiveType : std::uint8_t {
  kAllReduce = 0,
  kReduce = 1,
  kAllGather = 2,
  kGather = 3,
  kScatter = 4,
  kBroadcast = 5,
  kAllToAll = 6,
  kReduceScatter = 7,
  kBarrier = 9,
};
// Indexed by Op.
constexpr std::array kCollectiveTypes = {kBarrier,       kAllReduce, kReduce,
                                         kReduceScatter, kBroadcast, kScatter,
                                         kGather,        kAllGather, kAllToAll};
}  // namespace et

// Beyond this many, an empty compute node joins the dependencies, so that no list grows long.
constexpr std::size_t kMaxDependencies = 8;

void add_attribute(Proto& node, std::string_view name, int field, std::uint64_t value) {
  node.message(et::kNodeAttribute, Proto().text(et::kAttributeName, name).number(field, value));
}

void add_attribute(Proto& node, std::string_view name, std::string_view value) {
  node.message(et::kNodeAttribute,
               Proto().text(et::kAttributeName, name).text(et::kAttributeString, value));
}

int chakra_node_type(Op op) {
  if (op == Op::kSend) return et::kSendNode;
  if (op == Op::kRecv) return et::kRecvNode;
  return et::kCollectiveNode;
}

// ASTRA-sim needs decimal names, and takes "0" for the group of all ranks.
std::string chakra_name_of(const Trace& trace, std::uint32_t group) {
  const auto has_all_ranks = [&](const TracedGroup& each) {
    return each.is_sorted && !each.ranks.empty() &&
           each.ranks.back() + 1 == std::ssize(each.ranks) &&
           each.ranks.back() >= std::max(trace.ranks.rbegin()->first, trace.world_size - 1);
  };
  const bool is_world =
      std::ranges::find_if(trace.groups, has_all_ranks) - trace.groups.begin() == group;
  return cat(is_world ? 0 : group + 1);
}

// As in a trace that Chakra has converted from PyTorch's, the node's input is a list in Python's
// notation whose one item is a JSON text.
void describe_groups(Proto& node, const Trace& trace,
                     const std::map<std::uint32_t, std::string>& names) {
  JsonOut groups;
  groups.array([&] {
    for (const auto& [index, name] : names) {
      const std::vector<int>& ranks = trace.groups[index].ranks;
      groups.object("pg_name", name, "ranks", ranks, "group_size", ranks.size(), "group_count",
                    names.size());
    }
  });
  node.text(et::kNodeName, "## process_group:init ##")
      .number(et::kNodeType, et::kMetadataNode)
      .message(et::kNodeInputs, Proto().text(et::kInputsValues, cat("['", groups.text(), "']")));
}

void describe_to_chakra(Proto& node, const Trace& trace, int rank, const Entry& entry) {
  const Op op = entry.op();
  const TracedGroup& group = trace.group_of(entry.channel);
  const std::uint64_t bytes =
      (entry.in > 0 ? entry.in : entry.out) * size_of(entry.signature.dtype);
  node.text(et::kNodeName, name_of(op)).number(et::kNodeType, chakra_node_type(op));
  add_attribute(node, "is_cpu_op", et::kAttributeBool, 0);
  add_attribute(node, "comm_size", et::kAttributeInt64, bytes);
  add_attribute(node, "pg_desc", group.name);
  add_attribute(node, "dtype", name_of(entry.signature.dtype));
  if (!is_transfer(op)) {
    add_attribute(node, "comm_type", et::kAttributeInt64,
                  et::kCollectiveTypes.at(static_cast<std::size_t>(op)));
    return;
  }
  const std::int64_t peer = entry.signature.root >= 0 ? group.ranks[entry.signature.root] : -1;
  add_attribute(node, "comm_src", et::kAttributeInt32, op == Op::kSend ? rank : peer);
  add_attribute(node, "comm_dst", et::kAttributeInt32, op == Op::kSend ? peer : rank);
  add_attribute(node, "comm_tag", et::kAttributeInt32, entry.tag);
}

}  // namespace

// The time between calls becomes compute nodes, which depend on the calls that were waited for.
std::string to_chakra(const Trace& trace, int rank) {
  const std::deque<Entry>& calls = trace.ranks.at(rank).calls;
  const Time origin = trace.span().begin;
  const auto micros = [&](Time span) { return trace.timed() ? std::max<Time>(span, 0) / 1000 : 0; };
  Proto file;
  file.framed(Proto().text(et::kMetadataVersion, "0.0.4").bytes);
  std::uint64_t nodes = 0;
  std::vector<std::uint64_t> ids(calls.size());
  std::map<std::uint32_t, std::uint64_t> last_on_channel;
  std::vector<std::uint64_t> dependencies;  // The nodes that the program's next step depends on.
  Time now = calls.empty() ? 0 : calls[0].issued;
  const auto new_node = [&](Time begin, Time end) {
    Proto node;
    node.number(et::kNodeId, ++nodes)
        .number(et::kNodeStartMicros, micros(begin - origin))
        .number(et::kNodeDurationMicros, micros(end - begin));
    for (const std::uint64_t id : dependencies) node.number(et::kNodeDataDeps, id);
    return node;
  };
  std::map<std::uint32_t, std::string> group_names;
  for (const Entry& entry : calls) {
    const std::uint32_t group = trace.channels[entry.channel].group;
    if (!group_names.contains(group)) group_names[group] = chakra_name_of(trace, group);
  }
  Proto groups = new_node(origin, origin);
  describe_groups(groups, trace, group_names);
  file.framed(groups.bytes);
  dependencies = {nodes};
  for (const auto& [time, is_wait, index] : program_events(calls)) {
    const Entry& entry = calls[index];
    if (entry.has(Entry::kNoOp)) continue;
    if (micros(time - now) > 0 || dependencies.size() > kMaxDependencies) {
      Proto compute = new_node(now, time);
      compute.text(et::kNodeName, "compute").number(et::kNodeType, et::kComputeNode);
      add_attribute(compute, "is_cpu_op", et::kAttributeBool, 0);
      file.framed(compute.bytes);
      dependencies = {nodes};
    }
    now = std::max({now, time, is_wait ? entry.finished : 0});
    if (is_wait) {
      dependencies.push_back(ids[index]);
      continue;
    }
    Proto node = new_node(entry.started != 0 ? entry.started : entry.issued, entry.finished);
    ids[index] = nodes;
    if (!is_transfer(entry.op())) {
      // A collective also depends on the one before it on its channel.
      const std::uint64_t before = std::exchange(last_on_channel[entry.channel], nodes);
      if (before != 0 && std::ranges::count(dependencies, before) == 0) {
        node.number(et::kNodeDataDeps, before);
      }
    }
    describe_to_chakra(node, trace, rank, entry);
    add_attribute(node, "pg_name", group_names.at(trace.channels[entry.channel].group));
    file.framed(node.bytes);
  }
  return file.bytes;
}

}  // namespace stretto::detail::trace
