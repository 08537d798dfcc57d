#include "trace/exposure.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <queue>
#include <set>
#include <span>

namespace stretto::detail::trace {
namespace {

// Sweeps over the starts, waits and ends of the calls. It holds only those in flight.
class Sweep {
 public:
  Sweep(const RankTrace& rank, const std::function<void(const Stretch&)>& visit)
      : rank_(rank), visit_(visit), computing_(rank.computing) {}

  void run() {
    // No call starts before its issue, and the calls are in the order of issue.
    Time floor = 0;
    for (std::size_t call = 0; call < rank_.calls.size(); ++call) {
      const Entry& entry = rank_.calls[call];
      if (!entry.is_timed()) continue;
      floor = std::max(floor, std::min(entry.issued, entry.started));
      advance_to(floor);
      const Time begin = std::max(floor, entry.started);
      if (entry.finished <= begin) continue;
      const bool is_waited_for = entry.waited != 0 && entry.waited < entry.finished;
      const bool is_alone =
          events_.empty() &&
          (call + 1 == rank_.calls.size() ||
           entry.finished <= std::min(rank_.calls[call + 1].issued, rank_.calls[call + 1].started));
      if (is_alone && is_waited_for && entry.waited <= begin) {
        charge(entry, {begin, entry.finished}, true);
        floor = entry.finished;
        continue;
      }
      events_.push({begin, Step::kStart, call});
      if (is_waited_for) events_.push({std::max(begin, entry.waited), Step::kWait, call});
      events_.push({entry.finished, Step::kEnd, call});
    }
    advance_to(kMaxTime);
  }

 private:
  enum class Step : std::uint8_t { kStart, kWait, kEnd };

  struct Event {
    Time time;
    Step step;
    std::size_t call;

    auto operator<=>(const Event&) const = default;
  };

  void advance_to(Time limit) {
    for (; !events_.empty() && events_.top().time <= limit; events_.pop()) {
      const auto [time, step, call] = events_.top();
      if (!running_.empty() && time > now_)
        charge(rank_.calls[*(awaited_.empty() ? running_ : awaited_).begin()], {now_, time},
               !awaited_.empty());
      now_ = time;
      if (step == Step::kStart) running_.insert(call);
      if (step == Step::kWait) awaited_.insert(call);
      if (step != Step::kEnd) continue;
      running_.erase(call);
      awaited_.erase(call);
    }
  }

  void charge(const Entry& call, Interval time, bool is_waited_for) {
    if (!rank_.on_gpu) return visit_({&call, time, is_waited_for});
    while (time.begin < time.end) {
      while (!computing_.empty() && computing_.front().end <= time.begin)
        computing_ = computing_.subspan(1);
      const Interval next = computing_.empty() ? Interval{kMaxTime, kMaxTime} : computing_.front();
      const bool is_exposed = time.begin < next.begin;
      const Time end = std::min(time.end, is_exposed ? next.begin : next.end);
      visit_({&call, {time.begin, end}, is_exposed});
      time.begin = end;
    }
  }

  const RankTrace& rank_;
  const std::function<void(const Stretch&)>& visit_;
  std::span<const Interval> computing_;  // The intervals that the sweep has not passed yet.
  std::priority_queue<Event, std::vector<Event>, std::greater<>> events_;
  std::set<std::size_t> running_;
  std::set<std::size_t> awaited_;
  Time now_ = 0;
};

}  // namespace

void for_each_stretch(const RankTrace& rank, const std::function<void(const Stretch&)>& visit) {
  if (rank.tells_waits) Sweep(rank, visit).run();
}

}  // namespace stretto::detail::trace
