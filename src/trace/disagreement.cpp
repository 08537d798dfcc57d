#include "trace/disagreement.h"

#include "base/text.h"

namespace stretto::detail::trace {
namespace {

bool same_call(const Entry& a, const Entry& b) {
  const auto known = [&](Entry::Flags flag) { return !a.has(flag) && !b.has(flag); };
  // STRETTO_LOOSE_DTYPES lets a move with dtypes of one size succeed.
  const bool loose = !reduces(a.op()) && a.state == State::kDone && b.state == State::kDone &&
                     size_of(a.signature.dtype) == size_of(b.signature.dtype);
  return a.op() == b.op() && a.signature.flags == b.signature.flags &&
         (a.signature.dtype == b.signature.dtype || loose || !known(Entry::kNoDType)) &&
         (a.signature.reduction == b.signature.reduction || !known(Entry::kNoReduction)) &&
         (a.signature.root == b.signature.root || !known(Entry::kNoRoot));
}

// Takes the parties that have the call.
std::string different_calls(const Trace& trace, std::span<const Party> parties, bool by_count) {
  const std::size_t size = trace.group_of(parties[0].entry->channel).ranks.size();
  std::vector<std::pair<const Entry*, std::vector<int>>> camps;
  for (const auto& [rank, entry] : parties) {
    auto camp = std::ranges::find_if(camps, [&, entry = entry](const auto& other) {
      return same_call(*other.first, *entry) &&
             (!by_count || other.first->piece(size) == entry->piece(size));
    });
    if (camp == camps.end()) camp = camps.insert(camp, {entry, {}});
    camp->second.push_back(rank->rank);
  }
  std::ranges::stable_sort(camps, {}, [](const auto& camp) { return camp.second.size(); });
  std::string text;
  for (std::size_t i = 0; i < camps.size() && camps.size() > 1; ++i) {
    text += cat(i == 0                  ? ""
                : i + 1 == camps.size() ? ", but "
                                        : ", ",
                rank_list(camps[i].second), " called ", trace.describe(*camps[i].first));
  }
  return text;
}

std::string different_splits(const Trace& trace, std::span<const Party> parties) {
  const GroupInfo& group = trace.group_of(parties[0].entry->channel);
  std::vector<int> places;
  places.reserve(parties.size());
  for (const Party& party : parties) places.push_back(group.place_of(party.rank->rank));
  for (std::size_t g = 0; g < parties.size(); ++g) {
    for (std::size_t t = 0; t < parties.size(); ++t) {
      const std::uint64_t given = given_to(trace, parties[g], places[t]);
      const std::uint64_t taken = taken_from(trace, parties[t], places[g]);
      if (given == taken) continue;
      return cat("the sizes in ", name_of(parties[0].entry->op()), " disagree: rank ",
                 parties[g].rank->rank, " sends ", given, " elements to rank ",
                 parties[t].rank->rank, ", which expects ", taken);
    }
  }
  return {};
}

}  // namespace

std::uint64_t given_to(const Trace& trace, Party party, int place) {
  const Entry& entry = *party.entry;
  const GroupInfo& group = trace.group_of(entry.channel);
  const int own = from_root(entry.op()) ? group.place_of(party.rank->rank) : 0;
  if (entry.op() == Op::kSend) return entry.signature.root == place ? entry.in : 0;
  if (!flows(entry.signature, own, place)) return 0;
  const auto& splits = party.rank->lists_of(entry).in_splits;
  return !splits.empty()                 ? splits[place]
         : input_is_per_peer(entry.op()) ? entry.in / group.ranks.size()
                                         : entry.in;
}

std::uint64_t taken_from(const Trace& trace, Party party, int place) {
  const Entry& entry = *party.entry;
  const GroupInfo& group = trace.group_of(entry.channel);
  if (!flows(entry.signature, place, to_root(entry.op()) ? group.place_of(party.rank->rank) : 0))
    return 0;
  const auto& splits = party.rank->lists_of(entry).out_splits;
  return !splits.empty()                  ? splits[place]
         : output_is_per_peer(entry.op()) ? entry.out / group.ranks.size()
                                          : entry.out;
}

std::string disagreement_among(const Trace& trace, std::span<const Party> all) {
  std::vector<Party> parties;
  bool uneven = false;
  bool known = true;
  for (const Party& party : all) {
    if (party.entry == nullptr) continue;
    parties.push_back(party);
    const Lists& lists = party.rank->lists_of(*party.entry);
    uneven |= !lists.in_splits.empty() || !lists.out_splits.empty();
    known &= !party.entry->has(Entry::kNoSplits);
  }
  if (parties.size() < 2) return {};
  std::string text = different_calls(trace, parties, known && !uneven);
  if (!text.empty() || !known || parties[0].entry->has(Entry::kNoRoot)) return text;
  const auto is_lopsided = [](const Party& party) { return party.entry->in != party.entry->out; };
  const bool lopsided =
      parties[0].entry->op() == Op::kAllToAll && std::ranges::any_of(parties, is_lopsided);
  return uneven || lopsided ? different_splits(trace, parties) : text;
}

std::vector<Delivery> deliveries_in(const Trace& trace) {
  std::map<std::tuple<std::uint32_t, int, int, int>, std::array<std::vector<Party>, 2>> lines;
  std::vector<Delivery> deliveries;
  for (const auto& [number, rank] : trace.ranks) {
    for (const Entry& entry : rank.calls) {
      if (!is_transfer(entry.op())) continue;
      const bool sends = entry.op() == Op::kSend;
      const bool has_peer = entry.signature.root >= 0 && !entry.has(Entry::kNoRoot);
      const int peer = has_peer ? trace.group_of(entry.channel).ranks[entry.signature.root] : -1;
      lines[{trace.channels[entry.channel].group, sends ? number : peer, sends ? peer : number,
             entry.tag}][sends ? 0 : 1]
          .push_back({&rank, &entry});
    }
  }
  for (auto& [key, sides] : lines) {
    const auto is_done = [](const Party& party) { return party.entry->state == State::kDone; };
    const auto has_wrapped = [](const auto& side) {
      return !side.empty() && side[0].rank->wrapped;
    };
    const auto lead =
        std::ranges::any_of(sides, has_wrapped)
            ? std::ranges::count_if(sides[0], is_done) - std::ranges::count_if(sides[1], is_done)
            : 0;
    std::vector<Party>& behind = sides[lead > 0 ? 1 : 0];
    behind.insert(behind.begin(), std::abs(lead), Party());
    const std::size_t count = std::max(sides[0].size(), sides[1].size());
    for (auto& side : sides) side.resize(count);
    for (std::size_t i = 0; i < count; ++i) deliveries.push_back({sides[0][i], sides[1][i]});
  }
  return deliveries;
}

std::string disagreement_in(const Trace& trace, const Delivery& delivery) {
  const auto& [send, receive] = delivery;
  if (send.entry == nullptr || receive.entry == nullptr || receive.entry->state == State::kDone ||
      (send.entry->in == receive.entry->out &&
       send.entry->signature.dtype == receive.entry->signature.dtype)) {
    return {};
  }
  return cat("rank ", receive.rank->rank, " called ", trace.describe(*receive.entry), ", but rank ",
             send.rank->rank, " called ", trace.describe(*send.entry));
}

}  // namespace stretto::detail::trace
