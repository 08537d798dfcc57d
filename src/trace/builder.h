#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "trace/trace.h"

namespace stretto::detail::trace {

// Collects the files of one format into a Trace, and makes their contents consistent.
class TraceBuilder {
 public:
  explicit TraceBuilder(Format format, bool keep_details)
      : trace_{format}, keep_details_(keep_details) {}

  Trace& trace() { return trace_; }
  // Without details, only what a summary needs is kept.
  bool keeps_details() const { return keep_details_; }
  // Adds a note, unless the trace has it already.
  void note(const std::string& text);

  // Returns the index of a channel, which is added if it is new. `key` identifies the group in all
  // files. `ranks` is empty if this file does not list the members.
  std::uint32_t channel(const std::string& key, std::string_view name, std::vector<int> ranks,
                        std::string_view stream = {});
  // Notes ranks that are in the channel's group, in case no file lists its members.
  void add_known_members(std::uint32_t channel, std::span<const int> ranks);
  // Notes that the channel's group has all ranks of the job.
  void mark_as_world(std::uint32_t channel) { worlds_.insert(trace_.channels[channel].group); }

  // Stores details in the rank that is being read, and returns the index for `Entry::details`.
  // Equal details are stored once.
  std::uint32_t intern_details(RankTrace& rank, CallDetails details);

  // Returns the index for `Entry::site`, which is zero once the table is full.
  std::uint16_t intern_site(const SiteText& site);

  // Whether this file takes up where an earlier one of the same process has ended, as the cycles of
  // a profiler do.
  bool continues(const RankTrace& rank) const;
  // A later file of the same rank continues an earlier one, or else replaces it.
  RankTrace& add(RankTrace rank);
  Trace finish() &&;

 private:
  void infer_group_ranks();
  void make_consistent(RankTrace& rank);

  Trace trace_;
  bool keep_details_;
  std::map<std::string, std::uint32_t> groups_;
  std::map<std::pair<std::uint32_t, std::string>, std::uint32_t> channels_;
  std::map<std::uint32_t, std::set<int>> seen_in_;  // The known members, by group.
  std::set<std::uint32_t> worlds_;
  std::map<CallDetails, std::uint32_t> details_;
  std::map<std::string, std::uint16_t> sites_;
  std::set<std::string> notes_;
  std::map<int, Time> last_issues_;  // By rank.
};

}  // namespace stretto::detail::trace
