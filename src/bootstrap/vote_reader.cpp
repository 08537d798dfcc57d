#include "bootstrap/vote_reader.h"

#include <algorithm>

namespace stretto::detail {

// The state is read before the vote, since a rank that leaves sends its final vote first. A rank
// that is killed after it has accepted a failure stays kFailed, so its process is looked at too.
Voter VoteReader::read(int rank) {
  const bool has_left = group_.state_of(rank) > PeerState::kFailed ||
                        group_.process_of(rank).exit_state() != ExitState::kRunning;
  Voter voter = {group_.is_local(rank) ? parts_.shm_peers->vote_of(rank)
                                       : parts_.net->vote_of(rank)};
  if (has_left || voter.vote.is_final || is_responsive(rank)) {
    silent_.erase(rank);
    voter.is_suspected = has_left;
  } else {
    voter.is_suspected = silent_[rank].elapsed() > kSilenceLimit;
  }
  return voter;
}

bool VoteReader::is_responsive(int rank) {
  if (!group_.is_local(rank)) return parts_.net->request_vote(rank);
  return !(*parts_.shm_peers)[rank].process->stopped();
}

Duration VoteReader::longest_silence() {
  Duration longest{};
  for (auto& [rank, stopwatch] : silent_) longest = std::max(longest, stopwatch.elapsed());
  return longest;
}

}  // namespace stretto::detail
