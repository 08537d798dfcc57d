#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace stretto::detail {

// What one round of a group's consensus decides. See group/consensus.h. Ranks are group ranks, and
// lists of them are in ascending order.
struct Outcome {
  static auto fields(auto& self) { return std::tie(self.members, self.all_have_set_up); }
  bool operator==(const Outcome&) const = default;

  std::vector<int> members = {};  // They are the voters of the next round.
  bool all_have_set_up = false;   // All voters are members, and each one `has_set_up`.
};

struct Proposal {
  static auto fields(auto& self) { return std::tie(self.ballot, self.outcome); }
  bool operator==(const Proposal&) const = default;

  std::uint32_t ballot = 0;
  Outcome outcome = {};
};

// The error with which a rank has left a round that is not decided. It may join that round again.
struct Withdrawal {
  static auto fields(auto& self) { return std::tie(self.count, self.also_raised_by, self.failure); }
  bool operator==(const Withdrawal&) const = default;

  // How often ranks have withdrawn from this round. A rank raises another's error only if its own
  // count is lower, so it never raises one error twice.
  std::uint32_t count = 0;
  std::vector<int> also_raised_by = {};
  std::string failure = {};  // Failure::encode
};

// One rank's whole state in its group's consensus, which Paxos calls an acceptor's state. Only that
// rank changes it. The default is that of a rank that has never taken part.
struct Vote {
  static auto fields(auto& self) {
    return std::tie(self.round, self.last_outcome, self.has_joined, self.has_set_up, self.ballot,
                    self.accepted, self.withdrawal, self.is_final);
  }
  bool operator==(const Vote&) const = default;

  std::uint32_t round = 0;    // How many rounds it knows to be decided.
  Outcome last_outcome = {};  // That of the round before. Before the first, all ranks are members.

  // These five are about `round`.
  bool has_joined = false;
  bool has_set_up = false;   // It has just set up a new group of this round's voters.
  std::uint32_t ballot = 0;  // It accepts no proposal with a lower one.
  std::optional<Proposal> accepted = {};
  Withdrawal withdrawal = {};

  // It will never change: the rank has died, has left the group, or has given it up for good.
  bool is_final = false;
};

}  // namespace stretto::detail
