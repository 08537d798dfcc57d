#pragma once

#include <string>

#include "group/supervisor.h"
#include "sched/blocked_on.h"
#include "sched/state_machine.h"
#include "status/status_page.h"

namespace stretto::detail {

// The base of the state machines of collectives, sends and receives. They only say whom they await,
// and this class passes that on to the Supervisor and to the search for deadlocks.
class SupervisedCall : public StateMachine {
 public:
  SupervisedCall(GroupState& group, ProcessStatus& status)
      : group_(group), status_(status), supervisor_(group) {}

  Progress inspect(Interest interest) override;
  BlockedOn blocked_on() final { return supervisor_.blocked_on(awaiting()); }
  Error give_up(const Error& cause) override { return supervisor_.give_up(awaiting(), cause); }
  bool group_failed() const final { return group_.has_ended(); }

  GroupState& group() const { return group_; }

 protected:
  // The result's `call` is empty if the call has not started, or is not blocked.
  virtual Awaiting awaiting() = 0;

  // The Awaiting of `call`, which may be null, with all that follows from that alone.
  Awaiting awaiting_in(std::string where, const Call* call) const;

 private:
  GroupState& group_;
  ProcessStatus& status_;
  Supervisor supervisor_;
};

}  // namespace stretto::detail
