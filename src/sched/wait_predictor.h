#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>

#include "base/clock.h"
#include "call/site.h"

namespace stretto::detail {

class Task;

// Predicts, for each call site, whether a thread will wait for an asynchronous call as soon as it
// has made it, as DTensor mostly does. Waking the progress thread for such a call only slows it.
class WaitPredictor {
 public:
  // About what it costs to hand a call to the progress thread and back.
  static constexpr Duration kHandOver = std::chrono::microseconds(100);

  bool expects_wait(Site site) const { return streaks_[slot_of(site)] == kSure; }

  // Call it when the thread makes a call. If it has not waited for its last one by now, it did not
  // wait at once.
  void note_next_call() {
    if (last_task_ != nullptr) learn(false);
  }
  // Call it when the thread returns from making a call that a short spin did not finish.
  void note_return(const Task& task, Site site) {
    last_task_ = &task;
    last_slot_ = slot_of(site);
    returned_at_ = Clock::now();
  }
  void note_wait(const Task& task) {
    if (last_task_ != nullptr)
      learn(&task == last_task_ && Clock::now() - returned_at_ < kHandOver);
  }

 private:
  static constexpr std::size_t kSlots = 256;
  static constexpr std::uint8_t kSure = 2;

  static std::size_t slot_of(Site site) { return site.index() % kSlots; }

  void learn(bool waited_at_once) {
    std::uint8_t& streak = streaks_[last_slot_];
    streak = waited_at_once ? std::min<std::uint8_t>(streak + 1, kSure) : 0;
    last_task_ = nullptr;
  }

  std::array<std::uint8_t, kSlots> streaks_{};
  const Task* last_task_ = nullptr;  // It is only compared, and may be gone.
  std::size_t last_slot_ = 0;
  Clock::time_point returned_at_;
};

inline constinit thread_local WaitPredictor wait_predictor;

}  // namespace stretto::detail
