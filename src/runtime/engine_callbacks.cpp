// Callbacks of tasks, and the place in line of the calls that they issue.
//
// A callback that is attached to a finished task runs at once, so its calls come before whatever
// the program issues next. One attached in time runs on the pool, where its calls would race with
// the program's and could pair up differently on each rank; DDP's PowerSGD hook does just this. So
// attaching can put a Hold at the end of the task's lane. The callback's calls pass through a lane
// of the Hold's own, during the Hold's turn. The order is then the same either way.
#include <pthread.h>

#include <ctime>

#include "runtime/backoff.h"
#include "runtime/engine.h"
#include "runtime/streams.h"

namespace stretto::detail {

struct Engine::Place {
  enum class State : std::uint8_t { kOpen, kClosed, kOvertaken };

  std::shared_ptr<Lane> lane = std::make_shared<Lane>();
  // Guarded by the engine's mutex.
  State state = State::kOpen;
  std::optional<clockid_t> cpu_clock;  // Of the callback's thread, while it runs.
  bool returned = false;
};

thread_local Engine::Place* Engine::current_place_ = nullptr;

class Engine::Hold final : public Operation {
 public:
  Hold(Engine& engine, std::shared_ptr<Place> place) : engine_(engine), place_(std::move(place)) {}

  Progress advance() override {
    const std::scoped_lock lock(engine_.mutex_);
    Lane& lane = *place_->lane;
    const bool first = !std::exchange(begun_, true);
    if (first) {
      lane.busy_.store(false);
      engine_.start_next(lane);
    }
    if (!lane.busy_.load() && (place_->returned || idle_ticks_ >= kMostIdleTicks)) {
      place_->state = place_->returned ? Place::State::kClosed : Place::State::kOvertaken;
      return Progress::kDone;
    }
    return first ? Progress::kMoved : Progress::kBlocked;
  }

  // The callback may be waiting for a call that is queued behind it. If it neither computes nor
  // calls for long enough, it loses its place.
  Progress inspect(Interest /*interest*/) override {
    {
      const std::scoped_lock lock(engine_.mutex_);
      const Duration cpu_time = place_->cpu_clock ? time_on(*place_->cpu_clock) : Duration(0);
      const bool runs = cpu_time > Duration(0);
      const bool computes = cpu_time - std::exchange(cpu_time_, cpu_time) > kTick / 20;
      const bool in_the_way = !place_->lane->stands_for_->queue_.empty();
      idle_ticks_ =
          runs && in_the_way && !computes && !place_->lane->busy_.load() ? idle_ticks_ + 1 : 0;
    }
    return advance();
  }

  Stall stall() override { return {.computing = true}; }

  Error give_up(const Error& cause) override {
    const std::scoped_lock lock(engine_.mutex_);
    place_->state = Place::State::kOvertaken;
    for (Lane& lane = *place_->lane; !lane.queue_.empty();)
      engine_.doom(*lane.queue_.front(), cause);
    return cause;
  }

 private:
  static constexpr int kMostIdleTicks = 200;

  Engine& engine_;
  std::shared_ptr<Place> place_;
  bool begun_ = false;
  int idle_ticks_ = 0;
  Duration cpu_time_{};
};

bool Engine::set_callback(Task& task, std::function<void()> callback, bool keeps_place) {
  const StreamId stream = current_stream();
  const auto place = std::make_shared<Place>();
  std::unique_lock lock(mutex_);
  if (task.done()) return false;
  ++task.interest_;
  task.callbacks_.emplace_back([this, place, stream, callback = std::move(callback)] {
    run_callback(*place, stream, callback);
  });
  keeps_place |= current_place_ != nullptr;
  if (!keeps_place || task.parts_.kind != TaskKind::kCollective || stream != task.parts_.stream) {
    return true;
  }
  const std::shared_ptr<Lane>& lane = task.parts_.lane;
  place->lane->stands_for_ = lane->stands_for_ ? lane->stands_for_ : lane;
  place->lane->busy_.store(true);
  const auto hold = std::make_shared<Task>(
      runtime_, Submission{.kind = TaskKind::kHold,
                           .lane = place->lane->stands_for_,
                           .operation = std::make_unique<Hold>(*this, place)});
  enqueue(hold);
  const bool started = !hold->queued_;
  lock.unlock();
  if (started) kick();
  return true;
}

void Engine::run_callback(Place& place, StreamId stream, const std::function<void()>& callback) {
  const bool held = place.lane->stands_for_ != nullptr;
  if (clockid_t clock{}; held && pthread_getcpuclockid(pthread_self(), &clock) == 0) {
    const std::scoped_lock lock(mutex_);
    place.cpu_clock = clock;
  }
  current_place_ = held ? &place : nullptr;
  set_current_stream(stream);
  callback();
  current_place_ = nullptr;
  if (!held) return;
  {
    const std::scoped_lock lock(mutex_);
    place.returned = true;
  }
  View view;
  begin_helping();
  pass(view, kNobody);
  end_helping(view);
}

void Engine::redirect(Task& task) {
  const Place* place = current_place_;
  if (place == nullptr || place->lane->stands_for_ != task.parts_.lane) return;
  if (place->state == Place::State::kOpen) {
    task.parts_.lane = place->lane;
  } else {
    task.doom_ = Error(ErrorKind::kAborted,
                       "a future's callback made a call after later calls had overtaken it");
    task.doomed_.store(true);
  }
}

}  // namespace stretto::detail
