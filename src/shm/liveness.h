#pragma once

#include <linux/futex.h>
#include <pthread.h>

#include <atomic>
#include <cstdint>

namespace stretto::detail {

enum class ExitState : std::uint8_t {
  kRunning,
  kClean,   // It exited normally.
  kError,   // It exited with an error status or an uncaught exception.
  kKilled,  // It vanished: a signal, or _exit.
};

// Tells peers whether a process still runs. One of its threads holds a robust mutex for as long as
// it lives, and the kernel marks that mutex when the thread dies, however it dies. Unlike a socket,
// the mutex is not kept open by forked children. Peers only read its word, so asking is one load.
class Liveness {
 public:
  // Whether this system has robust mutexes. Without them, a killed rank looks absent.
  static bool detects_death();

  void hold();
  void let_go();

  // Says how the process is about to end. With `now`, peers treat it as gone already.
  void announce(ExitState end, bool now) {
    end_.store(end);
    if (now) gone_.store(true);
  }

  ExitState state() const { return gone_.load() || dead() ? end_.load() : ExitState::kRunning; }

  // It will never touch memory again.
  bool dead() const {
    return (__atomic_load_n(&mutex_.__data.__lock, __ATOMIC_ACQUIRE) & FUTEX_OWNER_DIED) != 0;
  }

 private:
  pthread_mutex_t mutex_{};
  std::atomic<ExitState> end_ = ExitState::kKilled;
  std::atomic<bool> gone_ = false;
};

}  // namespace stretto::detail
