#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "base/stopwatch.h"
#include "group/absence.h"
#include "group/awaiting.h"
#include "group/group_state.h"
#include "group/wording.h"
#include "sched/blocked_on.h"

namespace stretto::detail {

// Decides that a rank is lost or late, and fails the group with the message that says so. It is
// the only place that does, for collectives, sends, receives and set-up, on every transport. Each
// wait has a Supervisor of its own.
//
// A rank may send and then leave, so seeing that it is gone does not show that its data will never
// come. The waiter therefore calls `observe` first, then polls for the data once more, and calls
// `check` only if that found nothing: whatever an observed rank had sent was there for that poll.
class Supervisor {
 public:
  struct Observation {
    PeerStates gone;
    bool error_pending = false;
  };

  explicit Supervisor(GroupState& group) : group_(group) {}

  Observation observe() const;

  // Throws, having failed the group, if the wait can never end. With `timed`, the wait is also
  // subject to the timeout, and a warning is printed once. Call it several times a second.
  void check(const Awaiting& awaiting, const Observation& seen, bool timed);

  // The wait as the search for deadlocks sees it.
  BlockedOn blocked_on(Awaiting awaiting) const;

  // Forgets how long the wait has lasted.
  void restart() { standstill_ = nullptr; }

  // Fails the group because this rank cannot go on, and returns the group's first failure.
  Error give_up(const Awaiting& awaiting, const Error& cause);

 private:
  // What has been timed since the call last advanced.
  struct Standstill {
    std::uint64_t progress = 0;
    std::optional<Stopwatch> waited = {};
    std::optional<Stopwatch> since_death = {};  // Of a rank that the call does not await.
    std::optional<Stopwatch> since_loss = {};
    std::unique_ptr<AbsenceInquiry> inquiry = {};
  };

  PeerStates lost_among(const Awaiting& awaiting, const PeerStates& gone);
  void check_lost(const Awaiting& awaiting, const PeerStates& gone);
  void check_time(const Awaiting& awaiting);

  GroupState& group_;
  std::unique_ptr<Standstill> standstill_;  // On the heap, since most calls never need it.
  bool warned_ = false;
};

}  // namespace stretto::detail
