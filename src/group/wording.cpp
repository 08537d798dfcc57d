#include "group/wording.h"

#include <functional>
#include <utility>
#include <vector>

#include "base/text.h"

namespace stretto::detail {
namespace {

// A message describes at most this many ranks in detail.
constexpr int kMaxDescribed = 3;

const char* verb_for(PeerState state) {
  switch (state) {
    case PeerState::kDied:
      return "died (killed or crashed)";
    case PeerState::kDisconnected:
      return "was disconnected (a transfer with it stood still in a call that had failed)";
    case PeerState::kExitedWithError:
      return "exited with an error";
    case PeerState::kExited:
    case PeerState::kExiting:
      return "exited";
    default:
      return "left the group";
  }
}

ProcessDescription describe_lost_rank(const GroupState& group, int rank) {
  if (!group.is_local(rank)) {
    return {cat("Rank ", group.global(rank), " was on ",
                group.describe_host(group.topology().host_of(rank)), "."),
            describe_exception(group.global(rank), group.process_of(rank).exception())};
  }
  std::future<PeerStatus> reply = group.ask(rank, "");  // A rank on this host replies at once.
  return reply.valid() ? reply.get().description : ProcessDescription();
}

// The lines on the sites of the ranks that are in the call, and on where ranks have parted before.
std::string explain(const GroupState& group, const Awaiting& awaiting, SitesByRank sites) {
  for (const auto& [rank, site] : awaiting.sites) {
    const auto process = group.process_of(rank).on_host();
    if (process) sites.emplace(group.global(rank), read_site(*process, site.index()));
  }
  return awaiting.status != nullptr ? awaiting.status->explain(sites) : describe_sites(sites);
}

std::string describe_silence(const GroupState& group, int host, const std::vector<int>& ranks) {
  if (ranks.size() < group.topology().members(host).size()) {
    return cat(" There is no answer from ", rank_list(group.global(ranks)), " on ",
               group.describe_host(host), ", which may be stopped.");
  }
  return cat(" There is no answer from ", group.describe_host(host), " to ",
             group.describe_host(group.host()),
             ": the link is cut, or that host is down or stopped.");
}

// A receive from any source goes on without the ranks that have left, but one of them may be the
// sender that the program expects.
std::string describe_departures(const GroupState& group, const Awaiting& awaiting) {
  if (!awaiting.any) return "";
  std::vector<int> departed = awaiting.ranks;
  std::erase_if(departed, [&](int rank) { return group.state_of(rank) == PeerState::kActive; });
  if (departed.empty()) return "";
  return cat(" Earlier, ", rank_list(group.global(departed)), " left the group.");
}

}  // namespace

std::string describe_loss(const GroupState& group, const Awaiting& awaiting, const PeerStates& lost,
                          Duration waited, SitesByRank sites) {
  std::map<PeerState, std::vector<int>, std::greater<>> worst_first;
  for (const auto& [rank, state] : lost) worst_first[state].push_back(rank);
  std::string text;
  std::string details;
  std::string lines;
  int described = 0;
  for (const auto& [state, ranks] : worst_first) {
    text += cat(text.empty() ? "" : " and ", rank_list(group.global(ranks)), " ", verb_for(state));
    for (const int rank : ranks) {
      if (++described > kMaxDescribed) break;
      const ProcessDescription description = describe_lost_rank(group, rank);
      if (!description.sentences.empty()) details += " " + description.sentences;
      lines += description.lines;
    }
    if (state == PeerState::kExiting) {
      details += cat(" The exit status of ", rank_list(group.global(ranks)), " is not yet known.");
    }
  }
  if (!awaiting.call.empty()) text += cat(", so ", awaiting.call, " cannot finish");
  // TCP gives up on a cut link after about a quarter of an hour, which looks like a death.
  if (!group.is_local(worst_first.begin()->second[0]) && waited > std::chrono::minutes(5)) {
    details += cat(" After so long a wait, its link to ", group.describe_host(group.host()),
                   " may have been cut instead.");
  }
  return cat(text, ".", details, lines, explain(group, awaiting, std::move(sites)));
}

Failure failure_of_loss(const GroupState& group, const Awaiting& awaiting, const PeerStates& lost,
                        Duration waited) {
  Failure failure = Failure::of_call(ErrorKind::kRankLost, {}, awaiting.where,
                                     describe_loss(group, awaiting, lost, waited));
  for (const auto& [rank, state] : lost) {
    failure.ranks.push_back(rank);
    failure.is_death |= ended_badly(state);
  }
  return failure;
}

std::string describe_absence(const GroupState& group, const Awaiting& awaiting,
                             const Absence& absence, Duration waited) {
  const std::string start =
      cat(seconds(waited), awaiting.call.empty() ? "" : " in ", awaiting.call);
  SitesByRank sites = absence.present;
  if (absence.ranks.empty()) {
    return start + ", which all ranks have started." + explain(group, awaiting, sites);
  }
  std::vector<int> ranks;
  std::vector<int> never_on_stream;
  std::string details;
  std::string lines;
  std::map<int, std::vector<int>> silent_by_host;
  for (const auto& [rank, status] : absence.ranks) {
    ranks.push_back(group.global(rank));
    if (status && !status->uses_stream) never_on_stream.push_back(group.global(rank));
    if (!status) {
      silent_by_host[group.topology().host_of(rank)].push_back(rank);
    } else if (std::ssize(ranks) > kMaxDescribed) {
      continue;
    } else if (!status->description.sentences.empty()) {
      details += " " + status->description.sentences;
      lines += status->description.lines;
    } else if (!group.is_local(rank) && !status->joined) {
      details += cat(" Rank ", group.global(rank), " has not joined the group.");
    }
  }
  for (const auto& [host, silent] : silent_by_host)
    details += describe_silence(group, host, silent);
  std::string text =
      cat(start, " waiting for ", awaiting.any ? "any of " : "", rank_list(ranks), ".");
  if (awaiting.stream != nullptr && !never_on_stream.empty()) {
    text += cat(" The stream ", quote(*awaiting.stream), " has never been used by ",
                rank_list(never_on_stream), ".");
  }
  if (Cycle cycle = awaiting.status != nullptr ? awaiting.status->suspected_cycle() : Cycle();
      !cycle.empty()) {
    text += cat(" It is in a deadlock: ", cycle.text, ".");
    sites.merge(cycle.sites);
  }
  return cat(text, describe_departures(group, awaiting), details, explain(group, awaiting, sites),
             lines, describe_stacks(absence.stacks, kMaxDescribed));
}

std::string describe_wait(const std::string& where, const std::string& call,
                          const std::vector<int>& awaited, bool any) {
  return cat(where, ": ", call, ", for ", any && awaited.size() > 1 ? "any of " : "",
             rank_list(awaited));
}

}  // namespace stretto::detail
