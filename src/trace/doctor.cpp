#include "trace/doctor.h"

#include <set>

#include "base/text.h"
#include "trace/disagreement.h"

namespace stretto::detail::trace {
namespace {

// In a job that still runs, a call must have stood this long to count as stuck.
constexpr Time kPatience = 1'000'000'000;
constexpr std::size_t kMostOfAKind = 8;

// A call that some ranks are in, and that cannot finish for want of others.
struct Standstill {
  std::vector<Party> waiting = {};
  std::vector<int> absent = {};
  std::vector<int> unknown = {};  // Their files are missing, or do not reach that far.

  Time since() const { return waiting[0].entry->issued; }
};

class Doctor {
 public:
  explicit Doctor(const Trace& trace) : trace_(trace) {}

  std::vector<Finding> examine() && {
    for_each_collective(trace_,
                        [&](std::uint32_t, auto parties) { return check_collective(parties); });
    for (const Delivery& delivery : deliveries_in(trace_)) check_delivery(delivery);
    std::ranges::stable_sort(mismatches_, {}, &std::pair<Time, Finding>::first);
    for (auto& [time, finding] : mismatches_) add(std::move(finding));
    std::ranges::stable_sort(standstills_, {}, &Standstill::since);
    tell_deaths();
    tell_cycle();
    tell_standstills();
    tell_errors();
    if (const auto straggler = findings_.empty() ? find_straggler(trace_) : std::nullopt)
      add(*straggler);
    return std::move(findings_);
  }

 private:
  void add(Finding finding) {
    if (++told_[finding.kind] <= kMostOfAKind) findings_.push_back(std::move(finding));
  }

  std::string where(const Entry& entry) const {
    return cat(trace_.name_of(entry.channel),
               is_transfer(entry.op()) ? ", point-to-point call " : ", call ", entry.number);
  }

  std::string call_of(Party party) const {
    const std::string& label = party.rank->lists_of(*party.entry).label;
    return cat(where(*party.entry), ": ", trace_.describe(*party.entry),
               label.empty() ? "" : " for " + quote(label));
  }

  // A call that a failed group refused at once has waited for nobody.
  static bool is_stuck(Party party) {
    const Entry& entry = *party.entry;
    if (entry.state == State::kDone || (entry.state != State::kFailed && party.rank->cut))
      return false;
    if (entry.state == State::kFailed)
      return entry.started != 0 || entry.finished - entry.issued > 1'000'000;
    return party.rank->life != Life::kAlive || party.rank->read_at - entry.issued > kPatience;
  }

  // Returns whether later calls of the channel can still mean anything.
  bool check_collective(std::span<const Party> parties) {
    const Entry& any =
        *std::ranges::find_if(parties, [](Party party) { return party.entry != nullptr; })->entry;
    if (const std::string text = disagreement_among(trace_, parties); !text.empty()) {
      mismatches_.push_back({any.issued,
                             {"mismatch", minority(parties),
                              cat("The ranks first disagree in ", where(any), ": ", text, ".")}});
      return false;
    }
    Standstill still;
    Time gave_up = kLatest;
    bool any_started = false;
    for (const Party& party : parties) {
      if (party.entry == nullptr) continue;
      reached_.insert({party.rank->rank, any.channel});
      any_started |= party.entry->started != 0;
      if (party.entry->state == State::kFailed) gave_up = std::min(gave_up, party.entry->finished);
    }
    for (const Party& party : parties) {
      const Entry* entry = party.entry;
      const int rank = party.rank->rank;
      if (entry == nullptr) {
        const bool forgotten =
            party.rank->wrapped && !reached_.contains({rank, any.channel}) &&
            (party.rank->calls.empty() || party.rank->calls[0].issued > any.issued);
        (party.rank->cut || forgotten ? still.unknown : still.absent).push_back(rank);
      } else if (entry->issued > gave_up ||
                 (any_started && entry->started == 0 && entry->state != State::kDone)) {
        still.absent.push_back(rank);
      } else if (is_stuck(party)) {
        still.waiting.push_back(party);
      }
    }
    // Gloo retires a call a moment after it has finished.
    const auto has_moved_on = [&](Party party) {
      return party.rank->calls.back().issued > party.entry->issued;
    };
    const auto is_done = [](Party party) {
      return party.entry != nullptr && party.entry->state == State::kDone;
    };
    if (trace_.format == Format::kFlightRecorder && still.absent.empty() &&
        std::ranges::any_of(parties, is_done) && std::ranges::all_of(still.waiting, has_moved_on)) {
      return true;
    }
    // Gloo retires a call that has timed out like one that has finished.
    if (still.waiting.empty() && !still.absent.empty() &&
        trace_.format == Format::kFlightRecorder && any.finished == 0) {
      std::ranges::copy_if(parties, std::back_inserter(still.waiting),
                           [](Party party) { return party.entry != nullptr; });
    }
    if (still.waiting.empty()) return true;
    for (const int rank : trace_.group_of(any.channel).ranks) {
      if (!trace_.ranks.contains(rank)) still.unknown.push_back(rank);
    }
    standstills_.push_back(std::move(still));
    return false;
  }

  // Those whose call is not the commonest.
  std::vector<int> minority(std::span<const Party> parties) const {
    std::map<std::string, std::vector<int>> camps;
    for (const auto& [rank, entry] : parties) {
      if (entry != nullptr) camps[trace_.describe(*entry)].push_back(rank->rank);
    }
    std::size_t fewest = parties.size();
    for (const auto& [call, ranks] : camps) fewest = std::min(fewest, ranks.size());
    std::vector<int> suspects;
    for (const auto& [call, ranks] : camps) {
      if (ranks.size() == fewest) suspects.insert(suspects.end(), ranks.begin(), ranks.end());
    }
    std::ranges::sort(suspects);
    return suspects;
  }

  void check_delivery(const Delivery& delivery) {
    const auto& [send, receive] = delivery;
    if (const std::string text = disagreement_in(trace_, delivery); !text.empty()) {
      mismatches_.push_back(
          {receive.entry->issued,
           {"mismatch",
            {send.rank->rank, receive.rank->rank},
            cat("A receive does not fit its send in ", where(*receive.entry), ": ", text, ".")}});
      return;
    }
    for (const auto& [own, other] : {std::pair(send, receive), std::pair(receive, send)}) {
      // A receive may be posted long before it is needed.
      if (own.entry == nullptr || !is_stuck(own) ||
          (own.entry->waited == 0 && trace_.format == Format::kRecord))
        continue;
      const bool too_late = other.entry != nullptr && own.entry->finished != 0 &&
                            other.entry->issued > own.entry->finished;
      if (other.entry != nullptr && !too_late) continue;
      Standstill still = {.waiting = {own}};
      const std::vector<int>& members = trace_.group_of(own.entry->channel).ranks;
      const int peer = own.entry->has(Entry::kNoRoot) ? -1 : own.entry->signature.root;
      for (int place = 0; place < std::ssize(members); ++place) {
        if (peer >= 0 ? place != peer : members[place] == own.rank->rank) continue;
        (trace_.ranks.contains(members[place]) ? still.absent : still.unknown)
            .push_back(members[place]);
      }
      standstills_.push_back(std::move(still));
    }
  }

  std::string last_call(const RankTrace& rank, Time before = kLatest) const {
    for (auto entry = rank.calls.rbegin(); entry != rank.calls.rend(); ++entry) {
      if (entry->issued > before) continue;
      const bool open = entry->state == State::kQueued || entry->state == State::kStarted;
      return cat(open ? "is in " : "last called ", call_of({&rank, &*entry}));
    }
    return "had made no call";
  }

  // A launcher kills the other ranks too. Those that were waiting for somebody are not the cause.
  void tell_deaths() {
    std::set<int> victims;
    for (const Standstill& still : standstills_) {
      const bool explained = !still.absent.empty() || !still.unknown.empty();
      for (const Party& party : still.waiting) {
        if (explained || party.entry->state == State::kFailed) victims.insert(party.rank->rank);
      }
    }
    std::vector<int> killed;
    for (const auto& [number, rank] : trace_.ranks) {
      if (victims.contains(number) || !rank.first_error.empty() || !mismatches_.empty()) continue;
      if (rank.life == Life::kDied) killed.push_back(number);
      if (rank.life != Life::kCrashed) continue;
      add({"death",
           {number},
           cat("Rank ", number, " exited with an error. It ", last_call(rank), ".")});
    }
    if (killed.empty()) return;
    add({"death", killed,
         cat("R", rank_list(killed).substr(1), killed.size() > 1 ? " were" : " was",
             " killed or crashed, unless this is a copy of a running job's record. Rank ",
             killed[0], " ", last_call(trace_.ranks.at(killed[0])), ".")});
  }

  struct Edge {
    Party from;
    int to;
  };

  // A rank waits for the absent of the call that it is blocked in, or of any if that is not known.
  std::multimap<int, Edge> waits() const {
    std::multimap<int, Edge> edges;
    for (const bool blocked : {true, false}) {
      const auto known = edges;
      for (const Standstill& still : standstills_) {
        for (const Party& party : still.waiting) {
          if ((party.entry->waited != 0) != blocked || known.contains(party.rank->rank)) continue;
          for (const int rank : still.absent) edges.insert({party.rank->rank, {party, rank}});
        }
      }
    }
    return edges;
  }

  void tell_cycle() {
    const auto edges = waits();
    const auto end_of = [](const Entry& entry) {
      return entry.finished != 0 ? entry.finished : kLatest;
    };
    std::set<int> cleared;
    for (const auto& [start, first] : edges) {
      if (!cleared.insert(start).second) continue;
      std::map<int, Edge> reached_by;
      for (std::deque<int> queue = {start}; !queue.empty(); queue.pop_front()) {
        for (auto [edge, end] = edges.equal_range(queue.front()); edge != end; ++edge) {
          // Waits at different times make no cycle.
          const Entry& own = *edge->second.from.entry;
          if (own.issued > end_of(*first.from.entry) || first.from.entry->issued > end_of(own))
            continue;
          if (reached_by.try_emplace(edge->second.to, edge->second).second)
            queue.push_back(edge->second.to);
        }
      }
      if (!reached_by.contains(start)) continue;
      Finding cycle = {"cycle", {}, {}};
      do {
        const Edge& edge = reached_by.at(cycle.ranks.empty() ? start : cycle.ranks[0]);
        cycle.ranks.insert(cycle.ranks.begin(), edge.from.rank->rank);
        cycle.text = cat("rank ", cycle.ranks[0], " waits for rank ", edge.to, " in ",
                         call_of(edge.from), cycle.text.empty() ? "." : "; ", cycle.text);
      } while (cycle.ranks[0] != start);
      cycle.text = "The ranks wait for each other in a cycle: " + cycle.text;
      in_cycle_.insert(cycle.ranks.begin(), cycle.ranks.end());
      return add(std::move(cycle));
    }
  }

  std::string account(int number, Time before) const {
    const RankTrace& rank = trace_.ranks.at(number);
    const bool left =
        trace_.format == Format::kRecord && rank.life == Life::kLeft && before == kLatest;
    return cat(" Rank ", number, rank.host.empty() ? "" : " (on " + rank.host + ")",
               rank.life == Life::kAlive ? " still runs, and "
               : left                    ? " has exited, and "
                                         : " ",
               last_call(rank, before), ".");
  }

  std::string strangers_to(std::uint32_t channel) const {
    std::vector<int> ranks;
    for (const auto& [number, rank] : trace_.ranks) {
      if (trace_.group_of(channel).place_of(number) < 0) ranks.push_back(number);
    }
    if (ranks.empty()) return ", but all that have files arrived.";
    return cat(". If it has any of ", rank_list(ranks), ", that one never arrived.");
  }

  void tell_standstills() {
    for (const auto& [waiting, absent, unknown] : standstills_) {
      const Entry& entry = *waiting[0].entry;
      if (absent.empty() && unknown.empty() && (told_.contains("death") || !mismatches_.empty()))
        continue;
      if (in_cycle_.contains(waiting[0].rank->rank) && waiting.size() == 1) continue;
      if (!mismatches_.empty() && entry.state == State::kFailed) continue;
      std::vector<int> present;
      present.reserve(waiting.size());
      for (const Party& party : waiting) present.push_back(party.rank->rank);
      std::string text =
          cat(rank_list(present),
              entry.waited == 0 && trace_.format == Format::kRecord ? " started " : " waited in ",
              call_of(waiting[0]));
      text[0] = 'R';
      if (waiting[0].rank->life == Life::kAlive && entry.finished == 0) {
        text +=
            cat(", for ", seconds(Duration(waiting[0].rank->read_at - entry.issued)), " so far");
      }
      if (!absent.empty()) {
        text += cat(
            ", but ", rank_list(absent),
            entry.state == State::kFailed ? " never arrived before it failed." : " never arrived.");
      } else if (!unknown.empty()) {
        text += cat(". All others arrived, so the suspect is ", rank_list(unknown),
                    ", of which the trace does not tell.");
      } else if (trace_.group_of(entry.channel).guessed) {
        text += ". The trace does not list the group's ranks" + strangers_to(entry.channel);
      } else {
        const bool partly_known =
            (entry.flags & (Entry::kNoRoot | Entry::kNoReduction | Entry::kNoSplits)) != 0;
        text += cat(". All its ranks arrived, so ",
                    partly_known
                        ? "they disagree on a root, reduction or split, which this trace lacks, or "
                        : "",
                    "a rank is stopped or the network is at fault.");
      }
      for (std::size_t i = 0; i < std::min<std::size_t>(absent.size(), 3) && in_cycle_.empty();
           ++i) {
        text += account(absent[i], entry.finished != 0 ? entry.finished : kLatest);
      }
      add({"absence", absent.empty() ? unknown : absent, text});
    }
  }

  void tell_errors() {
    std::map<std::string, std::vector<int>> errors;
    for (const auto& [number, rank] : trace_.ranks) {
      if (!rank.first_error.empty()) errors[rank.first_error].push_back(number);
    }
    for (const auto& [error, ranks] : errors)
      add({"error", {}, cat("The first error on ", rank_list(ranks), " was: ", error)});
  }

  const Trace& trace_;
  std::set<std::pair<int, std::uint32_t>> reached_;  // Ranks that have had a call on a channel.
  std::vector<std::pair<Time, Finding>> mismatches_;
  std::vector<Standstill> standstills_;
  std::set<int> in_cycle_;
  std::map<std::string, std::size_t> told_;
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> diagnose(const Trace& trace) { return Doctor(trace).examine(); }

}  // namespace stretto::detail::trace
