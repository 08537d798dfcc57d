// Runs a replay on paper, one step of each rank in turn. A call is taken to finish only when all
// its ranks have started it, which is true enough on every backend. Any prefix of that run is a
// state that the real ranks can reach, so it can end a leg. Where all ranks are stuck, because the
// original had threads or sends that did not wait, a wait is put off to the end of its leg.

#include <numeric>

#include "base/errors.h"
#include "trace/replay.h"

namespace stretto::detail::trace {
namespace {

constexpr double kLegBytes = 1 << 30;  // For all ranks together.
constexpr double kErrandBytes = 16384;

class Rehearsal {
 public:
  Rehearsal(const Trace& trace, Replay& replay)
      : trace_(trace), replay_(replay), ranks_(replay.ranks.size()) {
    for (std::size_t r = 0; r < ranks_.size(); ++r) {
      std::deque<Entry> calls;
      std::map<std::string, std::size_t> last_in_lane;
      for (const Errand& errand : replay.ranks[r].errands) {
        const std::size_t index = calls.size();
        calls.push_back(errand.entry);
        meetings_.resize(std::max(meetings_.size(), errand.meeting + 1));
        ++meetings_[errand.meeting].members;
        ++meetings_[errand.meeting].obstacles;
        const std::string& stream = trace.channels[errand.entry.channel].stream;
        const bool transfer = is_transfer(errand.entry.op());
        if (transfer && stream.empty()) continue;
        const std::string lane = stream.empty() ? cat('\0', errand.entry.channel) : stream;
        if (const auto before = last_in_lane.find(lane); before != last_in_lane.end()) {
          meetings_[replay.ranks[r].errands[before->second].meeting].followers.push_back(
              errand.meeting);
          ++meetings_[errand.meeting].obstacles;
        }
        if (!transfer) last_in_lane[lane] = index;
      }
      ranks_[r].moments = moments_of(calls);
    }
  }

  void run() {
    begin_leg();
    std::size_t put_off = 0;
    for (;;) {
      bool moved = false;
      for (std::size_t r = 0; r < ranks_.size(); ++r) moved |= step(r);
      if (leg_bytes_ > (half_issued_ == 0 ? kLegBytes : 2 * kLegBytes)) {
        end_leg();
        begin_leg();
      }
      if (moved) continue;
      const auto stuck = std::ranges::find_if(
          ranks_, [](const Walker& rank) { return rank.next < rank.moments.size(); });
      if (stuck == ranks_.end()) break;
      ++stuck->next;
      ++put_off;
    }
    end_leg();
    if (std::ranges::any_of(ranks_, [](const Walker& rank) { return !rank.open.empty(); })) {
      reject("its calls wait for each other in a cycle; `stretto doctor` tells more");
    }
    if (put_off > 0)
      replay_.notes.push_back(
          cat("Waits put off, so that no backend can hang in them: ", put_off, "."));
  }

 private:
  struct Meeting {
    int members = 0;
    int issued = 0;
    int obstacles = 0;  // Issues, and calls ahead of it in a lane.
    std::vector<std::size_t> followers;
  };

  struct Walker {
    std::vector<Moment> moments;
    std::size_t next = 0;
    std::map<std::size_t, double> open;  // The bytes of errands that have not been waited for.
  };

  void clear_obstacle(std::size_t first) {
    for (std::vector<std::size_t> due = {first}; !due.empty();) {
      Meeting& meeting = meetings_[due.back()];
      due.pop_back();
      if (--meeting.obstacles == 0)
        due.insert(due.end(), meeting.followers.begin(), meeting.followers.end());
    }
  }

  bool is_done(std::size_t r, std::size_t errand) const {
    return meetings_[replay_.ranks[r].errands[errand].meeting].obstacles == 0;
  }

  bool step(std::size_t r) {
    Walker& rank = ranks_[r];
    if (rank.next == rank.moments.size()) return false;
    const auto [time, is_wait, index] = rank.moments[rank.next];
    if (is_wait && !is_done(r, index)) return false;
    ++rank.next;
    const Errand& errand = replay_.ranks[r].errands[index];
    std::vector<Step>& leg = replay_.ranks[r].legs.back();
    const double seconds = trace_.timed() ? to_seconds(std::max<Time>(time - origin_, 0)) : 0;
    if (!is_wait) {
      leg.push_back({Step::Kind::kIssue, index, seconds});
      const bool many =
          input_is_per_peer(errand.entry.op()) || output_is_per_peer(errand.entry.op());
      const auto elements = many ? std::reduce(errand.given.begin(), errand.given.end()) +
                                       std::reduce(errand.taken.begin(), errand.taken.end())
                                 : std::max(errand.entry.in, errand.entry.out);
      leg_bytes_ += rank.open[index] =
          kErrandBytes + static_cast<double>(elements * size_of(errand.entry.signature.dtype));
      Meeting& meeting = meetings_[errand.meeting];
      ++meeting.issued;
      half_issued_ += (meeting.issued == 1 ? 1 : 0) - (meeting.issued == meeting.members ? 1 : 0);
      clear_obstacle(errand.meeting);
    } else if (rank.open.erase(index) > 0) {
      const bool at_once =
          errand.entry.has(Entry::kBlocking) && !leg.empty() && leg.back().errand == index;
      at_once ? void(leg.back().kind = Step::Kind::kBlockingCall)
              : leg.push_back({Step::Kind::kWait, index, seconds});
    }
    return true;
  }

  void begin_leg() {
    leg_bytes_ = 0;
    origin_ = kLatest;
    for (std::size_t r = 0; r < ranks_.size(); ++r) {
      replay_.ranks[r].legs.emplace_back();
      if (ranks_[r].next < ranks_[r].moments.size())
        origin_ = std::min(origin_, ranks_[r].moments[ranks_[r].next].time);
    }
  }

  void end_leg() {
    replay_.peak_bytes = std::max(replay_.peak_bytes, carried_bytes_ + leg_bytes_);
    carried_bytes_ = 0;
    for (std::size_t r = 0; r < ranks_.size(); ++r) {
      std::erase_if(ranks_[r].open, [&](const auto& open) {
        const bool done = is_done(r, open.first);
        done ? replay_.ranks[r].legs.back().push_back({Step::Kind::kWait, open.first, 0})
             : void(carried_bytes_ += open.second);
        return done;
      });
    }
  }

  const Trace& trace_;
  Replay& replay_;
  std::vector<Walker> ranks_;
  std::vector<Meeting> meetings_;
  int half_issued_ = 0;
  double leg_bytes_ = 0;
  double carried_bytes_ = 0;
  Time origin_ = 0;
};

}  // namespace

void arrange_legs(const Trace& trace, Replay& replay) { Rehearsal(trace, replay).run(); }

}  // namespace stretto::detail::trace
