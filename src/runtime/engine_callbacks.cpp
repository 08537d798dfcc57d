// Callbacks of finished tasks, and the place in line of the calls that they issue.
//
// A callback that is attached to a finished task runs at once, so its calls come before whatever
// the program issues next. One attached in time runs on the pool, where its calls would race with
// the program's and could pair up differently on each rank; DDP's PowerSGD hook does just this. So
// a Hold keeps the task's lane while the callback runs, and the callback's calls pass through a
// lane of the Hold's own. The order is then the same either way.
#include "runtime/engine.h"
#include "runtime/streams.h"

namespace stretto::detail {
namespace {

// A callback may itself be waiting for a later call. After so long with nothing issued, it loses
// its place in line.
constexpr Duration kLongestHold = std::chrono::seconds(1);

struct Place {
  std::shared_ptr<Lane> lane = std::make_shared<Lane>();
  bool open = true;  // Guarded by the engine's mutex.
  std::atomic<bool> returned = false;
};

thread_local const Place* current_place = nullptr;

}  // namespace

class Engine::Hold final : public Operation {
 public:
  Hold(Engine& engine, std::shared_ptr<Place> place) : engine_(engine), place_(std::move(place)) {}

  Progress advance() override {
    return place_->returned.load() && close() ? Progress::kDone : Progress::kBlocked;
  }

  Progress inspect(Interest /*interest*/) override {
    const auto now = Clock::now();
    {
      const std::scoped_lock lock(engine_.mutex_);
      const Lane& lane = *place_->lane;
      if (std::exchange(issued_, lane.issued_) != lane.issued_ || lane.busy_.load()) since_ = now;
    }
    return now - since_ > kLongestHold && close() ? Progress::kDone : advance();
  }

  Stall stall() override { return {.computing = true}; }

 private:
  bool close() {
    const std::scoped_lock lock(engine_.mutex_);
    place_->open = place_->lane->busy_.load();
    return !place_->open;
  }

  Engine& engine_;
  std::shared_ptr<Place> place_;
  Clock::time_point since_ = Clock::now();
  std::uint64_t issued_ = 0;
};

bool Engine::set_callback(Task& task, std::function<void()> callback) {
  const std::scoped_lock lock(mutex_);
  if (task.done()) return false;
  if (task.callback_) {
    callback = [first = std::move(task.callback_), second = std::move(callback)] {
      first();
      second();
    };
  }
  task.callback_ = std::move(callback);
  ++task.interest_;
  return true;
}

void Engine::run_callback(Task& task) {
  const auto place = std::make_shared<Place>();
  if (std::exchange(task.holds_lane_, false)) {
    place->lane->stands_for_ = task.parts_.lane->stands_for_;
    const auto hold = std::make_shared<Task>(
        runtime_,
        Submission{.lane = task.parts_.lane, .operation = std::make_unique<Hold>(*this, place)});
    hold->holds_lane_ = true;
    hold->place_ = unfinished_.insert(unfinished_.end(), hold);
    activate(hold);
  }
  pool_.submit([this, place, stream = task.parts_.stream,
                callback = std::exchange(task.callback_, nullptr)] {
    current_place = place.get();
    set_current_stream(stream);
    callback();
    current_place = nullptr;
    place->returned.store(true);
    View view;
    begin_helping();
    pass(view, kNobody);
    end_helping(view);
  });
}

std::shared_ptr<Lane> Engine::redirect(std::shared_ptr<Lane> lane) {
  const Place* place = current_place;
  const bool held = place != nullptr && place->open && place->lane->stands_for_ == lane.get();
  return held ? place->lane : std::move(lane);
}

}  // namespace stretto::detail
