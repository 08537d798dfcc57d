// The export for Chakra's simulators.

#include "base/text.h"
#include "trace/export.h"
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
  const TracedGroup& group = trace.group_of(entry.channel);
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

}  // namespace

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
  std::vector<std::uint64_t> dependencies;  // What the program's next step follows.
  Time now = calls.empty() ? 0 : calls[0].issued;
  const auto new_node = [&](Time begin, Time end) {
    Proto node =
        Proto().number(1, ++nodes).number(6, micros(begin - origin)).number(7, micros(end - begin));
    for (const std::uint64_t id : dependencies) node.number(5, id);
    return node;
  };
  for (const auto& [time, is_wait, index] : program_events(calls)) {
    const Entry& entry = calls[index];
    if (micros(time - now) > 0 || dependencies.size() > 8) {
      file.framed(new_node(now, time)
                      .text(2, "compute")
                      .number(3, 4)
                      .message(10, chakra_attribute("is_cpu_op", 27, 0))
                      .bytes);
      dependencies = {nodes};
    }
    now = std::max({now, time, is_wait ? entry.finished : 0});
    if (is_wait) {
      dependencies.push_back(ids[index]);
      continue;
    }
    Proto node = new_node(entry.started != 0 ? entry.started : entry.issued, entry.finished);
    ids[index] = nodes;
    const std::uint64_t before =
        is_transfer(entry.op()) ? 0 : std::exchange(last_on_channel[entry.channel], nodes);
    if (before != 0 && std::ranges::count(dependencies, before) == 0) node.number(5, before);
    describe_to_chakra(node, trace, rank, entry);
    file.framed(node.bytes);
  }
  return file.bytes;
}

}  // namespace stretto::detail::trace
