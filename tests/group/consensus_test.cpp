// The rules of the consensus, on simulated ranks whose steps, deaths and links a seed chooses.
#include "group/consensus.h"

#include <algorithm>
#include <optional>
#include <random>
#include <set>

#include "base/numbers.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::ConsensusStep;
using detail::Vote;
using detail::Voter;

class SimulatedVoters {
 public:
  // Ranks with the same number in `hosts` can read each other's votes after a death.
  SimulatedVoters(std::vector<int> hosts, unsigned seed)
      : hosts_(std::move(hosts)),
        size_(static_cast<int>(hosts_.size())),
        random_(seed),
        votes_(size_, Vote{.last_outcome = {detail::iota(size_)}}),
        copies_(size_, std::vector<Vote>(size_)),
        sides_(size_),
        is_dead_(size_) {}

  int pick(int count) { return static_cast<int>(random_() % count); }
  void kill(int rank) { is_dead_[rank] = true; }
  // Only ranks on the same side reach each other from now on.
  void split(std::vector<int> sides) { sides_ = std::move(sides); }
  void suspect_wrongly(int percent) { wrong_suspicions_ = percent; }

  // Returns the rank that has changed its vote, if one has.
  std::optional<int> step_any_rank() {
    const int self = pick(size_);
    Vote& own = votes_[self];
    if (is_dead_[self] || own.round > 0) return std::nullopt;
    if (!std::exchange(own.has_joined, true)) return self;
    const Vote before = own;
    advance_consensus(self, own, [&](int rank) { return read(self, rank); });
    return own != before ? std::optional(self) : std::nullopt;
  }
  void run(int steps = 1500) {
    while (steps-- > 0) step_any_rank();
  }

  std::optional<std::vector<int>> decision_of(int rank) const {
    if (votes_[rank].round == 0) return std::nullopt;
    return votes_[rank].last_outcome.members;
  }
  // Those of the dead ranks count too.
  std::set<std::vector<int>> decisions() const {
    std::set<std::vector<int>> all;
    for (int rank = 0; rank < size_; ++rank) {
      if (const auto decision = decision_of(rank)) all.insert(*decision);
    }
    return all;
  }

 private:
  bool has_witness(int self, int dead) const {
    return std::ranges::any_of(detail::iota(size_), [&](int rank) {
      return hosts_[rank] == hosts_[dead] && !is_dead_[rank] && sides_[rank] == sides_[self];
    });
  }

  Voter read(int self, int rank) {
    Vote& copy = copies_[self][rank];
    const bool is_reached = !is_dead_[rank] && sides_[rank] == sides_[self];
    const bool is_proven_dead = is_dead_[rank] && has_witness(self, rank);
    if (pick(2) == 0) return {copy};  // The answer, or the suspicion, is late.
    if (is_reached || is_proven_dead) copy = votes_[rank];
    copy.is_final |= is_proven_dead;
    return {copy, !is_reached || pick(100) < wrong_suspicions_};
  }

  std::vector<int> hosts_;
  int size_;
  std::mt19937 random_;
  std::vector<Vote> votes_;
  std::vector<std::vector<Vote>> copies_;  // By reader.
  std::vector<int> sides_;
  std::vector<bool> is_dead_;
  int wrong_suspicions_ = 0;
};

// Rank 0 is dead from the start, and another dies right after the nth change of any vote.
TEST(Consensus, SurvivesADeathAtEveryStep) {
  for (const std::vector<int>& hosts : {std::vector{0, 0, 0}, {0, 0, 1, 1}, {0, 1, 2, 3, 4}}) {
    std::set<std::size_t> sizes;
    for (unsigned seed = 0; seed < 12; ++seed) {
      for (int last_change = 1; last_change <= 4 * std::ssize(hosts); ++last_change) {
        SimulatedVoters voters(hosts, seed);
        voters.kill(0);
        int victim = 0;
        for (int changes = 0, steps = 0; changes < last_change && steps < 1000; ++steps) {
          const std::optional<int> moved = voters.step_any_rank();
          changes += moved ? 1 : 0;
          victim = moved.value_or(victim);
        }
        voters.kill(victim);
        voters.run();
        SCOPED_TRACE(cat(hosts.size(), " ranks, seed ", seed, ", change ", last_change));
        // With its witness dead too, rank 0 is only suspected, and two of four are no majority.
        const bool must_decide = hosts.size() != 4 || victim != 1;
        if (!must_decide && voters.decisions().empty()) continue;
        ASSERT_EQ(voters.decisions().size(), 1U);
        const std::vector<int> members = *voters.decisions().begin();
        sizes.insert(members.size());
        EXPECT_NE(members[0], 0);
        for (int rank = 1; rank < std::ssize(hosts); ++rank) {
          if (rank == victim) continue;
          EXPECT_THAT(members, testing::Contains(rank));
          EXPECT_TRUE(!must_decide || voters.decision_of(rank) == members);
        }
      }
    }
    EXPECT_THAT(sizes, ElementsAre(hosts.size() - 2, hosts.size() - 1));
  }
}

TEST(Consensus, LetsOnlyAMajorityDecideAcrossACutLink) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    SimulatedVoters uneven({0, 1, 2, 3, 4}, seed);
    uneven.split({0, 1, 0, 1, 1});
    uneven.run();
    for (const int rank : {1, 3, 4}) EXPECT_EQ(uneven.decision_of(rank), (std::vector{1, 3, 4}));
    for (const int rank : {0, 2}) EXPECT_EQ(uneven.decision_of(rank), std::nullopt);

    SimulatedVoters even({0, 0, 1, 1}, seed);
    even.split({0, 0, 1, 1});
    even.run();
    EXPECT_THAT(even.decisions(), testing::IsEmpty());
  }
}

TEST(Consensus, NeverDecidesTwiceThoughLinksComeAndGoAndRanksDie) {
  int runs_with_a_decision = 0;
  for (unsigned seed = 0; seed < 4000; ++seed) {
    std::vector<int> hosts(2 + seed % 4);
    const int host_count = 1 + static_cast<int>(seed / 4 % 3);
    for (int rank = 0; rank < std::ssize(hosts); ++rank) hosts[rank] = rank % host_count;
    SimulatedVoters voters(hosts, seed);
    voters.suspect_wrongly(voters.pick(3) * 15);
    for (int change = 0; change < 8; ++change) {
      std::vector<int> sides(hosts.size());
      if (voters.pick(3) > 0) std::ranges::generate(sides, [&] { return voters.pick(2); });
      voters.split(sides);
      voters.run(voters.pick(80));
      if (voters.pick(3) == 0) voters.kill(voters.pick(static_cast<int>(hosts.size())));
    }
    ASSERT_LE(voters.decisions().size(), 1U) << "seed " << seed;
    runs_with_a_decision += static_cast<int>(voters.decisions().size());
  }
  EXPECT_GT(runs_with_a_decision, 2000);
}

}  // namespace
}  // namespace stretto::test
