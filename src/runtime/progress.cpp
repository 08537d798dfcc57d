#include "runtime/progress.h"

#include "kernels/splitter.h"
#include "runtime/runtime.h"

namespace stretto::detail {
namespace {

// It keeps ticking this long after the last task, so that a steady run of them need not wake it.
constexpr Duration kLinger = std::chrono::seconds(1);

}  // namespace

ProgressThread::ProgressThread(Runtime& runtime)
    : runtime_(runtime), thread_(start_thread("stretto-move", [this] { run(); })) {}

ProgressThread::~ProgressThread() {
  stopping_.store(true);
  runtime_.doorbell().ring(kProgress);
  thread_.join();
}

void ProgressThread::run() {
  Splitter::never_split_on_this_thread();
  Engine& engine = runtime_.engine();
  Doorbell& bell = runtime_.doorbell();
  Engine::View view;
  Backoff backoff;
  auto next_tick = Clock::now();
  auto next_rest = next_tick + kLinger;
  for (;;) {
    const std::uint32_t rings = bell.rings();
    if (stopping_.load()) return;
    const auto now = Clock::now();
    bool moved = false;
    if (engine.take_urgency() || now >= next_tick) {
      next_tick = now + kTick;
      if (runtime_.program().interrupt_unheard()) {
        engine.cancel_awaited(Error(ErrorKind::kAborted, "it was interrupted"));
      }
      engine.pool().grow_if_stuck();
      moved = engine.inspect(view);
    }
    if (!engine.helped()) {
      moved |= engine.pass(view, kNobody);
      const auto patience = Patience::of_progress(runtime_.crowding());
      if (!moved && !view.tasks.empty() && backoff.pause(now, patience)) continue;
      moved = moved || engine.pass(view, kProgress);
    }
    if (moved) {
      backoff.restart(Clock::now());
      continue;
    }
    Duration limit = next_tick - now;
    if (now >= next_rest) {
      next_rest = now + kLinger;
      if (engine.try_go_dormant()) limit = kForever;
    }
    bell.sleep(rings, kProgress, limit);
  }
}

}  // namespace stretto::detail
