#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shm/doorbell.h"
#include "stretto/error.h"

namespace stretto::detail {

enum class Progress : std::uint8_t { kBlocked, kMoved, kDone };

// Whether anybody wants an operation's result yet. A receive may be posted long before it is
// needed.
enum class Interest : std::uint8_t { kNone, kPolled, kAwaited };

struct Awaited {
  int rank = 0;               // Its global rank.
  std::uint64_t process = 0;  // The id of its arena.
};

// Why an operation is blocked.
struct BlockedOn {
  bool computing = false;  // On local work, which will end by itself.
  bool any = false;        // One of the awaited ranks is enough.
  int rank = 0;            // This process's global rank.
  std::string call = {};
  std::vector<Awaited> awaited = {};
};

// Something that advances in steps which never wait. One thread at a time uses it. Whoever catches
// an exception from it calls give_up, and then nothing more.
class StateMachine {
 public:
  virtual ~StateMachine() = default;

  virtual Progress advance() = 0;

  // Asks that these sleepers be rung when advance may move again, and then fences.
  virtual void wake_on_change(Sleepers /*who*/) {}

  // Like advance, but called only now and then: it also throws if the operation can never finish,
  // or if it has timed out.
  virtual Progress inspect(Interest /*interest*/) { return advance(); }

  virtual BlockedOn blocked_on() { return {}; }

  // Tells the other ranks that this one will not finish, and returns the error to report.
  virtual Error give_up(const Error& cause) { return cause; }

  // Whether its group has failed. Any thread may ask.
  virtual bool group_failed() const { return false; }

  // The sender, once a receive is done.
  virtual int source() const { return -1; }
};

}  // namespace stretto::detail
