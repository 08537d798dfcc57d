#include "record/channel_logger.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

namespace stretto::detail {

std::uint64_t ChannelLogger::issue_with_lists(record::Issue issue, const Call& call,
                                              const Annotation& annotation) const {
  thread_local std::vector<std::uint64_t> more;
  more.clear();
  const auto add_splits = [&](const BufferList& list, std::uint64_t& total) -> std::size_t {
    const std::span segments(list.segments, list.segments != nullptr ? size : 0);
    if (std::ranges::count(segments, list.count, &Segment::count) == std::ssize(segments)) return 0;
    total = 0;
    for (const Segment& segment : segments) total += more.emplace_back(segment.count);
    return segments.size();
  };
  const auto add_shape = [&](std::span<const std::int64_t> shape) -> std::size_t {
    if (shape.size() < 2) return 0;
    more.insert(more.end(), shape.begin(), shape.end());
    return shape.size();
  };
  const std::array lengths = {add_splits(call.in, issue.in), add_splits(call.out, issue.out),
                              add_shape(annotation.in_shape), add_shape(annotation.out_shape)};
  std::ranges::copy(lengths, issue.lengths.begin());
  const std::string_view label = annotation.label.substr(0, UINT8_MAX);
  const std::size_t numbers = more.size();
  more.resize(numbers + divide_up(label.size(), sizeof(std::uint64_t)));
  issue.label_bytes = label.copy(reinterpret_cast<char*>(more.data() + numbers), label.size());
  return record->issue(issue, more);
}

}  // namespace stretto::detail
