#pragma once

// How the ranks of a group agree on which of them go on. It is Paxos with a rotating coordinator,
// and this file has its rules, with no transport and no clock. Ranks send no proposals or promises:
// each publishes its Vote, and reads those of others.
//
// A round is one instance of Paxos, and decides one Outcome. It goes through ballots 0, 1, 2 and so
// on, which the voters take turns to coordinate. A voter reads only its ballot's coordinator, and
// moves to the next ballot if that one is lost. The coordinator reads all voters, and waits in each
// of two phases for every one that is not lost. In the first, the voters reach its ballot. It then
// proposes the outcome that was accepted with the highest ballot, or if there is none, that those
// voters go on. In the second phase they accept the proposal, and then it is decided.
//
// A lost voter is of one of two kinds. If its final vote is known, it is gone for certain. If not,
// it is only suspected, and may be running beyond a cut link. A phase succeeds if the voters that
// have taken part outnumber the suspected ones. So a proven death does not count against the rest,
// and any one rank can outlive all the others of its host.
//
// Why no two ranks decide differently: let a ballot be decided with the acceptors A and the
// suspects S, and let a higher ballot pass its first phase with the voters B and the suspects T.
// Suppose that the second coordinator has suspected every rank of A. Then no rank of B is in A. Nor
// was one of them gone for the first coordinator, which would have seen the higher ballot in its
// final vote, and given up its own. So B is within S, and |A| > |S| >= |B| > |T| >= |A|, which is
// impossible. The second coordinator has thus read a vote that had accepted the decided outcome.
// By induction over the ballots in between, as in any Paxos, it proposes that outcome again. This
// is why a death counts as proven only together with the dead rank's last vote.
// tests/model/consensus.pml checks the same rules with Spin.

#include <cstdint>
#include <functional>
#include <vector>

#include "group/vote.h"

namespace stretto::detail {

// What a rank knows of another voter. The vote may be out of date, and the suspicion wrong.
struct Voter {
  Vote vote = {};
  bool is_suspected = false;
};

struct ConsensusStep {
  enum class Result : std::uint8_t {
    kMoved,       // The rank's own vote has changed.
    kDecided,     // The same, and the round's outcome is in `last_outcome`.
    kWaiting,     // For the ranks in `awaited`.
    kNoMajority,  // This rank coordinates, and the ranks in `present` do not outnumber `suspected`.
  };

  Result result = Result::kMoved;
  std::vector<int> awaited = {};
  std::vector<int> present = {};
  std::vector<int> suspected = {};
};

// Takes one step for rank `self`, which has joined the round of its vote. The caller must publish
// the changed vote before the next step. `read` is called for the voters that the step needs.
ConsensusStep advance_consensus(int self, Vote& own, const std::function<Voter(int rank)>& read);

}  // namespace stretto::detail
