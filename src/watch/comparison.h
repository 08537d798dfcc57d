#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "call/partings.h"
#include "watch/inquirer.h"

namespace stretto::detail::watch {

using Channels = std::map<ChannelKey, ChannelInfo>;
// By global rank.
using ProgressByRank = std::map<int, RankProgress>;

// How far a channel's counts can be trusted. A graph's replays are not seen, so once calls have
// been captured, a replay on one rank may pair with an ordinary call on another.
enum class Trust : std::uint8_t { kNone, kUncertain, kFull };
Trust trust_in(ChannelKey key, const ChannelInfo& info, const ProgressByRank& progress);

// Compares the ranks' calls. Each round it asks only for sums over the new calls of each channel,
// and for the calls themselves only where those differ.
class Comparison {
 public:
  Comparison(Inquirer& inquirer, ProcessStatus& status, bool loose_dtypes)
      : inquirer_(inquirer), status_(status), loose_dtypes_(loose_dtypes) {}

  // `progress` is of those `active` ranks that have answered in this round. It returns the new
  // mismatches. Calls that agree, but come from different lines, are noted in the process's status.
  std::vector<Report> compare(const Channels& channels, const ProgressByRank& progress,
                              const std::vector<int>& active);

  // A rank that has left answers no questions, so only its last sums can be compared. `progress` is
  // the latest of every rank.
  std::vector<Report> compare_with_departed(const Channels& channels,
                                            const ProgressByRank& progress,
                                            const std::vector<int>& active);

  // Whether the ranks have been seen to differ on this channel. It is then compared no further.
  bool has_mismatch(ChannelKey key) const;

 private:
  struct State {
    // By rank: the last call up to which it has been compared with some other rank.
    std::map<int, std::uint64_t> compared;
    bool has_mismatch = false;
    PartingFilter partings;
  };

  // The same calls of two ranks, side by side.
  using CallPairs = std::vector<std::pair<CallView, CallView>>;

  std::optional<CallRange> next_range(ChannelKey key, const ChannelInfo& info,
                                      const ProgressByRank& progress,
                                      const std::vector<int>& active);
  void compare_ranges(const std::vector<CallRange>& ranges, const Channels& channels,
                      const ProgressByRank& progress, std::vector<Report>& reports);
  std::optional<Report> compare_range(const CallRange& range, const ChannelInfo& info,
                                      const std::map<int, RangeSums>& sums);
  bool differ(const Sums& a, const Sums& b) const;
  CallPairs fetch_pairs(const CallRange& range, int first_rank, int second_rank);
  // That call of each of the ranks that still has it.
  std::map<int, CallList> fetch_call(const CallView& call, const std::vector<int>& ranks);
  void note_partings(const CallPairs& pairs, const ChannelInfo& info);
  std::optional<Report> report_mismatch(const CallView& call, const ChannelInfo& info);
  Report report_splits(const CallRange& range, const ChannelInfo& info);

  Inquirer& inquirer_;
  ProcessStatus& status_;
  bool loose_dtypes_;
  std::map<ChannelKey, State> states_;
};

}  // namespace stretto::detail::watch
