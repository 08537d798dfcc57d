#include "runtime/wait.h"

#include <algorithm>

#include "base/errors.h"
#include "runtime/deadlock.h"
#include "runtime/runtime.h"

namespace stretto::detail {
namespace {

// Shorter waits are ordinary, and not worth publishing.
constexpr Duration kSuspiciousAfter = std::chrono::milliseconds(300);
// Reading the peers' boards costs more than a tick may, when there are many.
constexpr Duration kBeatInterval = std::chrono::milliseconds(100);

class Wait {
 public:
  Wait(Runtime& runtime, Operation& goal, Duration limit)
      : runtime_(runtime), engine_(runtime.engine()), goal_(goal), limit_(limit) {
    engine_.begin_helping();
  }
  ~Wait() { engine_.end_helping(view_); }
  Wait(const Wait&) = delete;
  Wait& operator=(const Wait&) = delete;

  // False if the limit passed first.
  bool run() {
    try {
      return loop();
    } catch (const Error& error) {
      throw goal_.give_up(error);
    } catch (const std::bad_alloc&) {
      throw goal_.give_up(as_error(std::current_exception()));
    } catch (...) {
      goal_.give_up(Error(ErrorKind::kAborted, "it was interrupted"));
      throw;
    }
  }

 private:
  bool loop() {
    const Patience patience = Patience::of_caller(runtime_.crowding());
    const auto start = Clock::now();
    auto next_tick = start + kTick;
    Backoff backoff;
    backoff.restart(start);
    quiet_since_ = start;
    for (;;) {
      if (note(goal_.advance())) return true;
      moved_ |= engine_.pass(view_, kNobody);
      const auto now = Clock::now();
      if (now - start >= limit_) return goal_.advance() == Progress::kDone;
      if (now >= next_tick) {
        next_tick = now + kTick;
        if (tick(now)) return true;
      }
      if (std::exchange(moved_, false)) {
        backoff.restart(now);
      } else if (!backoff.pause(now, patience) && doze(std::min(next_tick, start + limit_) - now)) {
        return true;
      }
    }
  }

  // Returns whether the goal is done.
  bool note(Progress progress) {
    if (progress == Progress::kMoved) {
      moved_ = true;
      ++goal_moves_;
    }
    return progress == Progress::kDone;
  }

  bool doze(Duration limit) {
    bool done = false;
    engine_.doze(view_, limit, [&] {
      goal_.wake_on_change(kCallers);
      done = note(goal_.advance());
      return done || moved_ || goal_.refused();
    });
    return done || (goal_.refused() && note(goal_.inspect(Interest::kAwaited)));
  }

  bool tick(Clock::time_point now) {
    if (const auto cycle = watch_.verdict_of_peers()) throw deadlock(*cycle);
    runtime_.program().check_interrupt();
    if (note(goal_.inspect(Interest::kAwaited))) return true;
    if (now - quiet_since_ < kSuspiciousAfter || now < next_beat_) return false;
    next_beat_ = now + kBeatInterval;

    // Asked first: a thread that is found to have ended has made all its calls.
    const bool alone = limit_ == kForever && !Pool::inside() && engine_.pool().idle() &&
                       runtime_.program().single_threaded();
    if (note(goal_.advance())) return true;
    auto stalls = engine_.survey(view_);
    const std::uint64_t moves = engine_.moves() + goal_moves_;
    if (std::exchange(moves_, moves) != moves) {
      quiet_since_ = now;
      watch_.withdraw();
    } else if (stalls) {
      stalls->insert(stalls->begin(), goal_.stall());
      if (const auto cycle = watch_.beat(*stalls, alone)) throw deadlock(*cycle);
    }
    return false;
  }

  static Error deadlock(const std::string& cycle) {
    return {ErrorKind::kDeadlock, cat("deadlock: ", cycle)};
  }

  Runtime& runtime_;
  Engine& engine_;
  Operation& goal_;
  Duration limit_;
  Engine::View view_;
  CycleWatch watch_{runtime_};
  bool moved_ = false;
  std::uint64_t goal_moves_ = 0;
  std::uint64_t moves_ = engine_.moves();
  Clock::time_point quiet_since_;
  Clock::time_point next_beat_;
};

// Waiting for a task, which the engine advances.
class TaskGoal final : public Operation {
 public:
  TaskGoal(Engine& engine, Task& task) : engine_(engine), task_(task) {
    Engine::add_interest(task_, 1);
  }
  ~TaskGoal() override { Engine::add_interest(task_, -1); }
  TaskGoal(const TaskGoal&) = delete;
  TaskGoal& operator=(const TaskGoal&) = delete;

  Progress advance() override { return task_.done() ? Progress::kDone : Progress::kBlocked; }

  Error give_up(const Error& cause) override {
    engine_.cancel(task_, cause);
    for (Engine::View view; !task_.done(); std::this_thread::yield()) engine_.pass(view, kNobody);
    Error error = task_.error().value_or(cause);
    engine_.mark_reported(task_);
    return error;
  }

 private:
  Engine& engine_;
  Task& task_;
};

}  // namespace

void block_on(Runtime& runtime, Operation& goal) { Wait(runtime, goal, kForever).run(); }

void Task::wait(Duration limit) {
  runtime_.check_not_forked();
  Engine& engine = runtime_.engine();
  if (!done()) {
    TaskGoal goal(engine, *this);
    if (!Wait(runtime_, goal, limit).run()) {
      const Stall stall = engine.stall_of(*this);
      throw Error(ErrorKind::kTimeout,
                  cat("timed out after ", seconds(limit), " waiting in ",
                      stall.awaited.empty() ? "a stream" : describe(stall), ". The call goes on."));
    }
  }
  engine.sweep();
  if (!error_) return;
  engine.mark_reported(*this);
  throw Error(*error_);
}

bool Task::on_done(std::function<void()> callback) {
  runtime_.check_not_forked();
  return runtime_.engine().set_callback(*this, std::move(callback));
}

}  // namespace stretto::detail
