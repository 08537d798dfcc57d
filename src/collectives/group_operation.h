#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "collectives/members.h"
#include "runtime/operation.h"

namespace stretto::detail {

// What collectives and transfers have in common: telling why one is stuck, and who is to blame.
class GroupOperation : public Operation {
 public:
  explicit GroupOperation(Members& members) : members_(members) {}

  Progress inspect(Interest interest) override;
  Stall stall() final;
  Error give_up(const Error& cause) override;
  bool refused() const final { return members_.failed(); }

 protected:
  struct Situation {
    std::string where = {};  // `group "dp", call 412`
    const Call* call = nullptr;
    std::vector<int> missing = {};
    bool any = false;            // One of the missing ranks is enough.
    bool all_take_part = false;  // Also those who are not missing.
    std::uint64_t headway = 0;   // Changes when the call advances, which restarts its timeout.
    std::string hint = {};
  };

  virtual Situation situation() = 0;

  Members& members() const { return members_; }

 private:
  void check_lost(const Situation& now, std::vector<int> gone);
  void check_time(const Situation& now);

  Members& members_;
  std::uint64_t headway_ = 0;
  Clock::time_point since_;
  bool timing_ = false;
  bool warned_ = false;
};

// The error for a call that needs ranks which are gone. It fails the group.
Error lose_ranks(Members& members, const std::string& where, const Call& call,
                 const std::vector<int>& gone);

}  // namespace stretto::detail
