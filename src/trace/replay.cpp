#include "trace/replay.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "trace/disagreement.h"

namespace stretto::detail::trace {
namespace {

constexpr int kMaxReplayedRanks = 256;
constexpr std::size_t kMaxReplayedCalls = 4'000'000;

class ReplayPlanner {
 public:
  explicit ReplayPlanner(const Trace& trace) : trace_(trace), missing_(trace.missing_ranks()) {}

  Replay plan() && {
    if (trace_.format == Format::kLog) reject("a log has only the calls that timed out");
    if (!trace_.knows_groups) reject("it does not record the groups of its calls");
    const int size =
        std::max(trace_.ranks.rbegin()->first, missing_.empty() ? 0 : missing_.back()) + 1;
    std::size_t calls = 0;
    for (const auto& [number, rank] : trace_.ranks)
      calls += rank.calls.size() * size / trace_.ranks.size();
    if (size > kMaxReplayedRanks || calls > kMaxReplayedCalls) {
      reject("it has ", size, " ranks and ", calls, " calls, but a replay takes at most ",
             kMaxReplayedRanks, " and ", kMaxReplayedCalls);
    }
    for_each_collective(
        trace_, [&](std::uint32_t, auto participants) { return match_collective(participants); });
    for (const SendRecvPair& send_recv : pair_sends_and_recvs(trace_)) match_send_recv(send_recv);
    if (match_count_ == 0) reject("there is no call that all its ranks have made");
    replay_.ranks.resize(size);
    std::vector<int> copied;
    for (int rank = 0; rank < size; ++rank) {
      const bool present = trace_.ranks.contains(rank);
      add_ops(rank, present ? trace_.ranks.at(rank) : stand_in_for(rank));
      if (!present && !replay_.ranks[rank].ops.empty()) copied.push_back(rank);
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
    reject(trace_.name_of(entry.channel), ", call ", entry.number, ", ", entry.operation(), ": ",
           cause);
  }

  bool match_collective(std::span<const RankCall> participants) {
    const auto present = std::ranges::count_if(
        participants, [](RankCall participant) { return participant.entry != nullptr; });
    const Entry& any = any_entry(participants);
    if (const std::string text = disagreement_among(trace_, participants); !text.empty())
      refuse(any, text);
    if (present < std::ssize(participants)) {
      dropped_ += present;
      return true;
    }
    const std::size_t size = trace_.group_of(any.channel).ranks.size();
    for (const auto& [rank, entry] : participants) {
      const CallDetails& details = rank->details_of(*entry);
      const bool asymmetric =
          entry->op() == Op::kAllToAll &&
          (entry->in != any.out || entry->out != any.in || entry->in % size != 0);
      const bool has_unknown_pieces = entry->op() != Op::kAllToAll && entry->has(Entry::kNoSplits);
      const bool uneven = asymmetric || has_unknown_pieces || !details.in_splits.empty() ||
                          !details.out_splits.empty();
      if (entry->has(Entry::kNoOp)) refuse(*entry, "the trace does not tell what it is");
      if (uneven && entry->has(Entry::kNoSplits))
        refuse(any, "its splits are uneven, and the trace does not have them in full");
      if (uneven && participants.size() < size) {
        refuse(any, cat("its splits are uneven, so the trace of ", rank_list(missing_from(any)),
                        " is needed too"));
      }
      if (entry->has(Entry::kNoSplits)) guesses_.insert("splits, so they are equal");
      if (entry->has(Entry::kNoRoot)) guesses_.insert("roots, so they are each group's first rank");
      if (entry->has(Entry::kNoReduction)) guesses_.insert("reductions, so they are sums");
      if (entry->has(Entry::kNoDType)) guesses_.insert("some dtypes, so they are uint8");
      match_id_of_[entry] = match_count_;
    }
    used_groups_.insert(trace_.channels[any.channel].group);
    ++match_count_;
    return true;
  }

  void match_send_recv(const SendRecvPair& send_recv) {
    const auto& [send, receive] = send_recv;
    if (send.entry != nullptr && receive.entry != nullptr) {
      if (send.entry->bytes() != receive.entry->bytes())
        refuse(*receive.entry, "it does not fit its send");
      match_id_of_[send.entry] = match_count_;
      match_id_of_[receive.entry] = match_count_;
      ++match_count_;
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

  // Finds a rank whose calls can stand in for the missing rank's, because it is in all of that
  // rank's groups.
  const RankTrace& stand_in_for(int missing) const {
    for (const auto& [number, rank] : trace_.ranks) {
      const auto shares = [&, number = number](std::uint32_t group) {
        return trace_.groups[group].group_rank_of(missing) < 0 ||
               trace_.groups[group].group_rank_of(number) >= 0;
      };
      if (std::ranges::all_of(used_groups_, shares)) return rank;
    }
    reject("the trace of rank ", missing, " is needed too: no other rank is in all of its groups");
  }

  void add_ops(int number, const RankTrace& source) {
    std::vector<ReplayOp>& ops = replay_.ranks[number].ops;
    for (const Entry& entry : source.calls) {
      const TracedGroup& group = trace_.group_of(entry.channel);
      const int own = group.group_rank_of(number);
      const auto match_id = match_id_of_.find(&entry);
      if (own < 0 || match_id == match_id_of_.end() ||
          (is_transfer(entry.op()) && source.rank != number))
        continue;
      const CallDetails& details = source.details_of(entry);
      ReplayOp replay_op = {
          .entry = entry,
          .shape = details.in_shape.empty() ? details.out_shape : details.in_shape,
          .match_id = match_id->second};
      const std::uint64_t count_per_peer = entry.count_per_peer(group.ranks.size());
      for (int group_rank = 0; group_rank < std::ssize(group.ranks); ++group_rank) {
        const bool is_peer = group_rank == entry.signature.root;
        std::uint64_t sent = 0;
        std::uint64_t received = 0;
        if (is_transfer(entry.op())) {
          sent = is_peer ? entry.in : 0;
          received = is_peer ? entry.out : 0;
        } else if (source.rank == number && !entry.has(Entry::kNoRoot)) {
          sent = send_count(trace_, {&source, &entry}, group_rank);
          received = recv_count(trace_, {&source, &entry}, group_rank);
        } else {
          // The call is another rank's, or its root is a guess, so only its count can be used.
          sent = flows(entry.signature, own, group_rank) ? count_per_peer : 0;
          received = flows(entry.signature, group_rank, own) ? count_per_peer : 0;
        }
        replay_op.send_counts.push_back(sent);
        replay_op.recv_counts.push_back(received);
      }
      ops.push_back(std::move(replay_op));
    }
    put_in_channel_order(ops);
  }

  // A call's later parts, and the calls that callbacks make, are recorded after calls that they run
  // before. This insertion sort puts each channel's collectives in the order in which they ran, and
  // leaves the times of issue where they were.
  static void put_in_channel_order(std::vector<ReplayOp>& ops) {
    std::map<std::uint32_t, std::vector<std::size_t>> indices_by_channel;
    for (std::size_t i = 0; i < ops.size(); ++i) {
      if (!is_transfer(ops[i].entry.op())) indices_by_channel[ops[i].entry.channel].push_back(i);
    }
    for (const auto& [channel, indices] : indices_by_channel) {
      for (std::size_t i = indices.size(); i-- > 1;) {
        for (std::size_t j = i;
             j < indices.size() && ops[indices[j]].match_id < ops[indices[j - 1]].match_id; ++j) {
          std::swap(ops[indices[j]], ops[indices[j - 1]]);
          std::swap(ops[indices[j]].entry.issued, ops[indices[j - 1]].entry.issued);
        }
      }
    }
  }

  const Trace& trace_;
  std::vector<int> missing_;
  Replay replay_;
  std::map<const Entry*, std::size_t> match_id_of_;
  std::size_t match_count_ = 0;
  std::size_t dropped_ = 0;
  std::set<std::uint32_t> used_groups_;  // The groups that have a collective in the replay.
  std::set<std::string_view> guesses_;
};

}  // namespace

Replay plan_replay(const Trace& trace) {
  Replay replay = ReplayPlanner(trace).plan();
  divide_into_sections(trace, replay);
  return replay;
}

}  // namespace stretto::detail::trace
