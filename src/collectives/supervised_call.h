#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "collectives/group_state.h"
#include "sched/state_machine.h"

namespace stretto::detail {

// What collectives and transfers have in common: telling why one is stuck, and who is to blame.
class SupervisedCall : public StateMachine {
 public:
  explicit SupervisedCall(GroupState& members) : members_(members) {}

  Progress inspect(Interest interest) override;
  BlockedOn blocked_on() final;
  Error give_up(const Error& cause) override;
  bool group_failed() const final { return members_.failed(); }

 protected:
  struct Awaiting {
    std::string where = {};  // `group "dp", call 412`
    const Call* call = nullptr;
    std::vector<int> missing = {};
    bool any = false;            // One of the missing ranks is enough.
    bool all_take_part = false;  // Also those who are not missing.
    std::uint64_t headway = 0;   // Changes when the call advances, which restarts its timeout.
    std::string hint = {};
  };

  virtual Awaiting situation() = 0;

  GroupState& members() const { return members_; }

 private:
  void check_lost(const Awaiting& now, std::vector<int> gone);
  void check_time(const Awaiting& now);

  GroupState& members_;
  std::uint64_t headway_ = 0;
  Clock::time_point since_;
  bool timing_ = false;
  bool warned_ = false;
};

// The error for a call that needs ranks which are gone. It fails the group.
Error lose_ranks(GroupState& members, const std::string& where, const Call& call,
                 const std::vector<int>& gone);

}  // namespace stretto::detail
