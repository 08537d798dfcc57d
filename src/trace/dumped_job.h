#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "trace/builder.h"
#include "trace/json.h"

namespace stretto::detail::trace {

// A dump's `pg_status`. Its keys are ids that each process counts for itself, and only an entry
// says which group an id stands for.
struct GroupStatus {
  std::map<std::int64_t, Counters> by_id;
  std::map<std::int64_t, std::uint32_t> channels_by_id;
  std::vector<std::uint32_t> channels;  // The channels of the groups in `pg_config`.
  // Whether `channels` is in the order in which the groups were made. That order is unknown if
  // their names are hashes and not numbers.
  bool is_in_order_of_creation = true;
};

// What the flight-recorder dumps of one job share, and what only all of them together tell.
class DumpedJob {
 public:
  // Every dump repeats the same lists of ranks and the same stacks, so these two cache their
  // results.
  std::uint32_t channel_of(TraceBuilder& builder, std::string_view name,
                           std::string_view description, Json ranks);
  std::uint16_t site_of(TraceBuilder& builder, Json frames);

  void add_status(int rank, GroupStatus status) { statuses_[rank] = std::move(status); }
  // Gives the ranks their counters, and adds the unfinished calls that only those show.
  void apply_statuses(Trace& trace);

 private:
  void identify_groups(const Trace& trace);

  std::unordered_map<std::uint64_t, std::uint32_t> channels_;
  std::unordered_map<std::uint64_t, std::uint16_t> sites_;
  std::map<int, GroupStatus> statuses_;
};

}  // namespace stretto::detail::trace
