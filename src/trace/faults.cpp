#include "trace/faults.h"

#include <set>

#include "base/text.h"
#include "trace/disagreement.h"

namespace stretto::detail::trace {
namespace {

// In a job that still runs, a call must have stood this long to count as stuck.
constexpr Time kPatience = 1'000'000'000;

class FaultFinder {
 public:
  explicit FaultFinder(const Trace& trace) : trace_(trace) {}

  Faults find() && {
    for_each_collective(trace_,
                        [&](std::uint32_t, auto parties) { return check_collective(parties); });
    for (const Delivery& delivery : deliveries_in(trace_)) check_delivery(delivery);
    std::ranges::stable_sort(mismatches_, {}, &std::pair<Time, Finding>::first);
    std::ranges::stable_sort(standstills_, {}, &Standstill::since);
    Faults faults = {{}, std::move(standstills_)};
    for (auto& [time, finding] : mismatches_) faults.mismatches.push_back(std::move(finding));
    return faults;
  }

 private:
  // A call that a failed group refused at once has waited for nobody.
  static bool is_stuck(Party party) {
    const Entry& entry = *party.entry;
    if (entry.state == State::kDone || (entry.state != State::kFailed && party.rank->cut))
      return false;
    if (entry.state == State::kFailed)
      return entry.started != 0 || entry.finished - entry.issued > 1'000'000;
    return party.rank->life != ExitState::kRunning ||
           party.rank->read_at - entry.issued > kPatience;
  }

  // Returns whether later calls of the channel can still mean anything.
  bool check_collective(std::span<const Party> parties) {
    const Entry& any = any_entry(parties);
    if (const std::string text = disagreement_among(trace_, parties); !text.empty()) {
      mismatches_.push_back(
          {any.issued,
           {"mismatch", minority(parties),
            cat("The ranks first disagree in ", trace_.where(any), ": ", text, ".")}});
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
    std::ranges::copy(trace_.missing_from(trace_.group_of(any.channel)),
                      std::back_inserter(still.unknown));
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
      mismatches_.push_back({receive.entry->issued,
                             {"mismatch",
                              {send.rank->rank, receive.rank->rank},
                              cat("A receive does not fit its send in ",
                                  trace_.where(*receive.entry), ": ", text, ".")}});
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

  const Trace& trace_;
  std::set<std::pair<int, std::uint32_t>> reached_;  // Ranks that have had a call on a channel.
  std::vector<std::pair<Time, Finding>> mismatches_;
  std::vector<Standstill> standstills_;
};

}  // namespace

Faults faults_in(const Trace& trace) { return FaultFinder(trace).find(); }

}  // namespace stretto::detail::trace
