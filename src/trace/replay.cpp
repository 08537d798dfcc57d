#include "trace/replay.h"

#include <set>

#include "base/errors.h"
#include "trace/disagreement.h"

namespace stretto::detail::trace {
namespace {

constexpr int kMaxReplayedRanks = 256;
constexpr std::size_t kMaxReplayedCalls = 4'000'000;

class Matcher {
 public:
  explicit Matcher(const Trace& trace) : trace_(trace), missing_(trace.missing_ranks()) {}

  Replay match() && {
    const int size =
        std::max(trace_.ranks.rbegin()->first, missing_.empty() ? 0 : missing_.back()) + 1;
    std::size_t calls = 0;
    for (const auto& [number, rank] : trace_.ranks)
      calls += rank.calls.size() * size / trace_.ranks.size();
    if (size > kMaxReplayedRanks || calls > kMaxReplayedCalls) {
      reject("it has ", size, " ranks and ", calls, " calls, but a replay takes at most ",
             kMaxReplayedRanks, " and ", kMaxReplayedCalls);
    }
    for_each_collective(trace_,
                        [&](std::uint32_t, auto parties) { return take_collective(parties); });
    for (const Delivery& delivery : deliveries_in(trace_)) take_delivery(delivery);
    if (meetings_ == 0) reject("there is no call that all its ranks have made");
    replay_.ranks.resize(size);
    std::vector<int> copied;
    for (int rank = 0; rank < size; ++rank) {
      const bool present = trace_.ranks.contains(rank);
      if (const RankTrace* model = present ? &trace_.ranks.at(rank) : model_for(rank))
        add_errands(rank, *model);
      if (!present && !replay_.ranks[rank].errands.empty()) copied.push_back(rank);
    }
    if (!copied.empty())
      replay_.notes.push_back(
          cat("Another rank's calls stand in for those of ", rank_list(copied), "."));
    if (dropped_ > 0)
      replay_.notes.push_back(
          cat("Calls left out, because a partner's call is not in the trace: ", dropped_, "."));
    for (const std::string_view guess : guesses_)
      replay_.notes.push_back(cat("The trace does not tell ", guess, "."));
    return std::move(replay_);
  }

 private:
  std::vector<int> missing_from(const Entry& entry) const {
    return trace_.missing_from(trace_.group_of(entry.channel));
  }

  [[noreturn]] void refuse(const Entry& entry, const std::string& cause) const {
    reject(trace_.name_of(entry.channel), ", call ", entry.number, ", ", name_of(entry.op()), ": ",
           cause);
  }

  bool take_collective(std::span<const Party> parties) {
    const auto present =
        std::ranges::count_if(parties, [](Party party) { return party.entry != nullptr; });
    const Entry& any = any_entry(parties);
    if (const std::string text = disagreement_among(trace_, parties); !text.empty())
      refuse(any, text);
    if (present < std::ssize(parties)) {
      dropped_ += present;
      return true;
    }
    const std::size_t size = trace_.group_of(any.channel).ranks.size();
    for (const auto& [rank, entry] : parties) {
      const Lists& lists = rank->lists_of(*entry);
      const bool lopsided = entry->op() == Op::kAllToAll &&
                            (entry->in != any.out || entry->out != any.in || entry->in % size != 0);
      const bool uneven = lopsided || !lists.in_splits.empty() || !lists.out_splits.empty();
      if (uneven && entry->has(Entry::kNoSplits))
        refuse(any, "its splits are uneven, and the trace does not have them in full");
      if (uneven && parties.size() < size) {
        refuse(any, cat("its splits are uneven, so the trace of ", rank_list(missing_from(any)),
                        " is needed too"));
      }
      if (entry->has(Entry::kNoSplits)) guesses_.insert("splits, so they are equal");
      if (entry->has(Entry::kNoRoot)) guesses_.insert("roots, so they are each group's first rank");
      if (entry->has(Entry::kNoReduction)) guesses_.insert("reductions, so they are sums");
      if (entry->has(Entry::kNoDType)) guesses_.insert("some dtypes, so they are uint8");
      meeting_of_[entry] = meetings_;
    }
    used_.insert(trace_.channels[any.channel].group);
    ++meetings_;
    return true;
  }

  void take_delivery(const Delivery& delivery) {
    const auto& [send, receive] = delivery;
    if (send.entry != nullptr && receive.entry != nullptr) {
      if (send.entry->bytes() != receive.entry->bytes())
        refuse(*receive.entry, "it does not fit its send");
      meeting_of_[send.entry] = meeting_of_[receive.entry] = meetings_++;
      return;
    }
    const Entry* alone = send.entry != nullptr ? send.entry : receive.entry;
    if (alone == nullptr) return;
    if (alone->has(Entry::kNoRoot)) refuse(*alone, "the trace does not tell its peer");
    const int peer = alone->signature.root >= 0
                         ? trace_.group_of(alone->channel).ranks[alone->signature.root]
                         : -1;
    if (peer >= 0 && !trace_.ranks.contains(peer))
      refuse(*alone, cat("the trace of its peer, rank ", peer, ", is needed too"));
    ++dropped_;
  }

  // A rank that is in all the groups that this one is in.
  const RankTrace* model_for(int missing) const {
    for (const auto& [number, rank] : trace_.ranks) {
      const auto shares = [&, number = number](std::uint32_t group) {
        return trace_.groups[group].place_of(missing) < 0 ||
               trace_.groups[group].place_of(number) >= 0;
      };
      if (std::ranges::all_of(used_, shares)) return &rank;
    }
    reject("the trace of rank ", missing, " is needed too: no other rank is in all of its groups");
  }

  void add_errands(int number, const RankTrace& model) {
    std::vector<Errand>& errands = replay_.ranks[number].errands;
    for (const Entry& entry : model.calls) {
      const GroupInfo& group = trace_.group_of(entry.channel);
      const int own = group.place_of(number);
      const auto meeting = meeting_of_.find(&entry);
      if (own < 0 || meeting == meeting_of_.end() ||
          (is_transfer(entry.op()) && model.rank != number))
        continue;
      const Lists& lists = model.lists_of(entry);
      Errand errand = {.entry = entry,
                       .shape = lists.in_shape.empty() ? lists.out_shape : lists.in_shape,
                       .meeting = meeting->second};
      const std::uint64_t piece = entry.piece(group.ranks.size());
      for (int place = 0; place < std::ssize(group.ranks); ++place) {
        const bool is_peer = place == entry.signature.root;
        const bool copies = model.rank != number || entry.has(Entry::kNoRoot);
        if (is_transfer(entry.op())) {
          errand.given.push_back(is_peer ? entry.in : 0);
          errand.taken.push_back(is_peer ? entry.out : 0);
        } else {
          errand.given.push_back(!copies ? given_to(trace_, {&model, &entry}, place)
                                 : flows(entry.signature, own, place) ? piece
                                                                      : 0);
          errand.taken.push_back(!copies ? taken_from(trace_, {&model, &entry}, place)
                                 : flows(entry.signature, place, own) ? piece
                                                                      : 0);
        }
      }
      errands.push_back(std::move(errand));
    }
    put_in_channel_order(errands);
  }

  // A call's later parts, and the calls of callbacks, are recorded after calls that they run
  // before.
  static void put_in_channel_order(std::vector<Errand>& errands) {
    std::map<std::uint32_t, std::vector<std::size_t>> places;
    for (std::size_t i = 0; i < errands.size(); ++i) {
      if (!is_transfer(errands[i].entry.op())) places[errands[i].entry.channel].push_back(i);
    }
    for (const auto& [channel, line] : places) {
      for (std::size_t i = line.size(); i-- > 1;) {
        for (std::size_t j = i;
             j < line.size() && errands[line[j]].meeting < errands[line[j - 1]].meeting; ++j) {
          std::swap(errands[line[j]], errands[line[j - 1]]);
          std::swap(errands[line[j]].entry.issued, errands[line[j - 1]].entry.issued);
        }
      }
    }
  }

  const Trace& trace_;
  std::vector<int> missing_;
  Replay replay_;
  std::map<const Entry*, std::size_t> meeting_of_;
  std::size_t meetings_ = 0;
  std::size_t dropped_ = 0;
  std::set<std::uint32_t> used_;  // Groups.
  std::set<std::string_view> guesses_;
};

}  // namespace

Replay plan_replay(const Trace& trace) {
  Replay replay = Matcher(trace).match();
  arrange_legs(trace, replay);
  return replay;
}

}  // namespace stretto::detail::trace
