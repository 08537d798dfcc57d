#pragma once

#include <cstdint>

#include "shm/doorbell.h"
#include "stretto/error.h"

namespace stretto::detail {

class Task;
struct BlockedOn;

enum class Progress : std::uint8_t { kBlocked, kMoved, kDone };

// Whether anybody wants a task's result yet. A receive may be posted long before it is needed.
enum class Interest : std::uint8_t { kNone, kPolled, kAwaited };

// The protocol of one call, which advances in steps that never wait. One thread at a time uses it.
// Whoever catches an exception from it calls give_up, and then nothing more.
class StateMachine {
 public:
  virtual ~StateMachine() = default;

  virtual Progress advance() = 0;

  // For the thread that submits a call. If the call is so small that handing it to another thread
  // would cost more than it does, this spins for some microseconds. True if advance can then move.
  virtual bool spin_if_small() { return false; }

  // Asks that these sleepers be woken when advance may move again, and then fences.
  virtual void wake_on_change(Sleepers /*who*/) {}

  // Like advance, but called only every tick. It also throws if the call can never finish, or if it
  // has timed out.
  virtual Progress inspect(Interest /*interest*/) { return advance(); }

  virtual BlockedOn blocked_on();

  // Called when it is blocked and nobody waits for it. If another task will advance it, it may call
  // Task::park, and must then see to it that Task::unpark is called when it is done.
  virtual void offer_parking(Task& /*task*/) {}

  // Tells the other ranks that this one will not finish, and returns the error to report.
  virtual Error give_up(const Error& cause) { return cause; }

  // Any thread may ask.
  virtual bool group_failed() const { return false; }

  // The sender, once a receive is done.
  virtual int source() const { return -1; }
};

}  // namespace stretto::detail
