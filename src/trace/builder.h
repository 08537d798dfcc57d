#pragma once

#include <map>
#include <optional>
#include <set>

#include "trace/trace.h"

namespace stretto::detail::trace {

// Valid UTF-8 of a bounded length, with a question mark for each control character or stray byte.
std::string clean_text(std::string_view text, std::size_t max_bytes = 256);

// Collects the files of one format into a Trace, and sees to it that what they claim fits together.
class TraceBuilder {
 public:
  explicit TraceBuilder(Format format, bool keep_details)
      : trace_{format}, keep_details_(keep_details) {}

  Trace& trace() { return trace_; }

  // Files agree on a group's `key`. No ranks means that this file does not list them.
  std::uint32_t channel(const std::string& key, std::string_view name, std::vector<int> ranks,
                        std::string_view stream = {});
  // For a group whose ranks no file lists: it has at least these.
  void add_known_members(std::uint32_t channel, std::span<const int> ranks);
  void mark_as_world(std::uint32_t channel) { worlds_.insert(trace_.channels[channel].group); }

  // The index for `Entry::lists`, in the rank that is being read.
  std::uint32_t intern_details(RankTrace& rank, CallDetails details);

  // A later file of the same rank replaces an earlier one.
  RankTrace& add(RankTrace rank);
  Trace finish() &&;

 private:
  void infer_group_ranks();

  Trace trace_;
  bool keep_details_;
  std::map<std::string, std::uint32_t> groups_;
  std::map<std::pair<std::uint32_t, std::string>, std::uint32_t> channels_;
  std::map<std::uint32_t, std::set<int>> seen_in_;  // By group.
  std::set<std::uint32_t> worlds_;
  std::map<CallDetails, std::uint32_t> details_;
};

}  // namespace stretto::detail::trace
