// Divides a replay into sections by a dry run, which takes one step of each rank in turn. In the
// dry run a call finishes only when all its ranks have issued it; no backend needs more than that.
// So the real ranks can reach any state of the dry run, and a section may end anywhere.
//
// The dry run can get stuck where the traced job did not, if that job had threads, or sends that
// did not wait for their receives. One wait is then deferred to the end of its section.

#include <algorithm>
#include <cstddef>
#include <deque>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "base/errors.h"
#include "trace/replay.h"

namespace stretto::detail::trace {
namespace {

// A section ends once all ranks' buffers reach this size.
constexpr double kSectionBytes = 1 << 30;
// An allowance for the objects that each call needs besides its buffers.
constexpr double kBytesPerOp = 16384;

class DryRun {
 public:
  DryRun(const Trace& trace, Replay& replay)
      : trace_(trace), replay_(replay), ranks_(replay.ranks.size()) {
    for (std::size_t r = 0; r < ranks_.size(); ++r) {
      std::deque<Entry> calls;
      std::map<std::string, std::size_t> last_in_queue;
      for (const ReplayOp& replay_op : replay.ranks[r].ops) {
        const std::size_t index = calls.size();
        calls.push_back(replay_op.entry);
        matched_calls_.resize(std::max(matched_calls_.size(), replay_op.match_id + 1));
        ++matched_calls_[replay_op.match_id].members;
        ++matched_calls_[replay_op.match_id].dependencies;
        const std::string& stream = trace.channels[replay_op.entry.channel].stream;
        const bool transfer = is_transfer(replay_op.entry.op());
        if (transfer && stream.empty()) continue;
        // Calls on one named stream run in order, as do the collectives of one group outside any
        // stream. The zero keeps a channel's number apart from the names of streams.
        const std::string queue = stream.empty() ? cat('\0', replay_op.entry.channel) : stream;
        if (const auto before = last_in_queue.find(queue); before != last_in_queue.end()) {
          matched_calls_[replay.ranks[r].ops[before->second].match_id].dependents.push_back(
              replay_op.match_id);
          ++matched_calls_[replay_op.match_id].dependencies;
        }
        if (!transfer) last_in_queue[queue] = index;
      }
      ranks_[r].events = program_events(calls);
    }
  }

  void run() {
    begin_section();
    std::size_t deferred_waits = 0;
    for (;;) {
      bool moved = false;
      for (std::size_t r = 0; r < ranks_.size(); ++r) moved |= step(r);
      // A section may grow to twice its size while only some ranks of a call have issued it.
      if (section_bytes_ > (partly_issued_ == 0 ? kSectionBytes : 2 * kSectionBytes)) {
        end_section();
        begin_section();
      }
      if (moved) continue;
      const auto stuck = std::ranges::find_if(
          ranks_, [](const RankCursor& rank) { return rank.next < rank.events.size(); });
      if (stuck == ranks_.end()) break;
      ++stuck->next;
      ++deferred_waits;
    }
    end_section();
    if (std::ranges::any_of(ranks_, [](const RankCursor& rank) { return !rank.open.empty(); })) {
      reject("its calls wait for each other in a cycle; `stretto doctor` tells more");
    }
    if (deferred_waits > 0)
      replay_.notes.push_back(
          cat("Waits put off, so that no backend can hang in them: ", deferred_waits, "."));
  }

 private:
  struct MatchedCall {
    int members = 0;
    int issued = 0;
    // The issues that the call still lacks, and the unfinished calls ahead of it in a queue.
    int dependencies = 0;
    std::vector<std::size_t> dependents;
  };

  struct RankCursor {
    std::vector<ProgramEvent> events;
    std::size_t next = 0;
    // The bytes of each op that has not been waited for, by index.
    std::map<std::size_t, double> open;
  };

  void resolve_dependency(std::size_t first) {
    for (std::vector<std::size_t> worklist = {first}; !worklist.empty();) {
      MatchedCall& matched = matched_calls_[worklist.back()];
      worklist.pop_back();
      if (--matched.dependencies == 0)
        worklist.insert(worklist.end(), matched.dependents.begin(), matched.dependents.end());
    }
  }

  bool is_done(std::size_t r, std::size_t replay_op) const {
    return matched_calls_[replay_.ranks[r].ops[replay_op].match_id].dependencies == 0;
  }

  bool step(std::size_t r) {
    RankCursor& rank = ranks_[r];
    if (rank.next == rank.events.size()) return false;
    const auto [time, is_wait, index] = rank.events[rank.next];
    if (is_wait && !is_done(r, index)) return false;
    ++rank.next;
    const ReplayOp& replay_op = replay_.ranks[r].ops[index];
    std::vector<ReplayStep>& section = replay_.ranks[r].sections.back();
    const double seconds = trace_.timed() ? to_seconds(std::max<Time>(time - origin_, 0)) : 0;
    if (!is_wait) {
      section.push_back({ReplayStep::Kind::kIssue, index, seconds});
      const bool many =
          input_is_per_peer(replay_op.entry.op()) || output_is_per_peer(replay_op.entry.op());
      const auto elements =
          many ? std::reduce(replay_op.send_counts.begin(), replay_op.send_counts.end()) +
                     std::reduce(replay_op.recv_counts.begin(), replay_op.recv_counts.end())
               : std::max(replay_op.entry.in, replay_op.entry.out);
      const double bytes =
          kBytesPerOp + static_cast<double>(elements * size_of(replay_op.entry.signature.dtype));
      rank.open[index] = bytes;
      section_bytes_ += bytes;
      MatchedCall& matched = matched_calls_[replay_op.match_id];
      ++matched.issued;
      if (matched.issued == 1) ++partly_issued_;
      if (matched.issued == matched.members) --partly_issued_;
      resolve_dependency(replay_op.match_id);
    } else if (rank.open.erase(index) > 0) {
      const bool at_once = replay_op.entry.has(Entry::kBlocking) && !section.empty() &&
                           section.back().replay_op == index;
      if (at_once) {
        section.back().kind = ReplayStep::Kind::kBlockingCall;
      } else {
        section.push_back({ReplayStep::Kind::kWait, index, seconds});
      }
    }
    return true;
  }

  void begin_section() {
    section_bytes_ = 0;
    origin_ = kMaxTime;
    for (std::size_t r = 0; r < ranks_.size(); ++r) {
      replay_.ranks[r].sections.emplace_back();
      if (ranks_[r].next < ranks_[r].events.size())
        origin_ = std::min(origin_, ranks_[r].events[ranks_[r].next].time);
    }
  }

  // Waits for every open call that can finish. The others keep their buffers into the next section.
  void end_section() {
    replay_.peak_bytes = std::max(replay_.peak_bytes, carried_bytes_ + section_bytes_);
    carried_bytes_ = 0;
    for (std::size_t r = 0; r < ranks_.size(); ++r) {
      std::erase_if(ranks_[r].open, [&](const auto& open) {
        const bool done = is_done(r, open.first);
        if (done) {
          replay_.ranks[r].sections.back().push_back({ReplayStep::Kind::kWait, open.first, 0});
        } else {
          carried_bytes_ += open.second;
        }
        return done;
      });
    }
  }

  const Trace& trace_;
  Replay& replay_;
  std::vector<RankCursor> ranks_;
  std::vector<MatchedCall> matched_calls_;
  int partly_issued_ = 0;
  double section_bytes_ = 0;
  double carried_bytes_ = 0;
  Time origin_ = 0;
};

}  // namespace

void divide_into_sections(const Trace& trace, Replay& replay) { DryRun(trace, replay).run(); }

}  // namespace stretto::detail::trace
