#pragma once

#include <linux/futex.h>
#include <pthread.h>

#include <atomic>
#include <cstdint>

namespace stretto::detail {

// The first four values are stored in the record's file.
enum class ExitState : std::uint8_t {
  kRunning,
  kClean,    // It exited normally.
  kError,    // It exited with an error status or an uncaught exception.
  kKilled,   // It vanished, through a signal or _exit.
  kExiting,  // It makes no more calls, but its exit status is not yet known.
};

// The state of a process that vanishes after it has announced this one.
constexpr ExitState after_vanishing(ExitState announced) {
  return announced == ExitState::kExiting ? ExitState::kClean : announced;
}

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

  // MPI_Finalize waits for all ranks, so a process inside it makes no call before its peers have
  // entered it too.
  void announce_mpi_finalize() { in_mpi_finalize_.store(true); }
  bool has_entered_mpi_finalize() const { return in_mpi_finalize_.load(); }

  ExitState state() const {
    if (dead()) return after_vanishing(end_.load());
    return gone_.load() ? end_.load() : ExitState::kRunning;
  }

  // Whether the process has ended, and so will never touch memory again.
  bool dead() const {
    return (__atomic_load_n(&mutex_.__data.__lock, __ATOMIC_ACQUIRE) & FUTEX_OWNER_DIED) != 0;
  }

 private:
  pthread_mutex_t mutex_{};
  std::atomic<ExitState> end_ = ExitState::kKilled;
  std::atomic<bool> gone_ = false;
  std::atomic<bool> in_mpi_finalize_ = false;
};

}  // namespace stretto::detail
