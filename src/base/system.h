#pragma once

#include <csignal>
#include <cstdint>
#include <functional>
#include <thread>
#include <utility>

#include "stretto/export.h"

namespace stretto::detail {

// Owns a file descriptor.
class STRETTO_API Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

// Unpredictable, and never zero.
STRETTO_API std::uint64_t random_id();

// Blocks the calling thread's signals, except those of faults, while it lives. A thread that is
// started meanwhile inherits that.
class BlockedSignals {
 public:
  BlockedSignals();
  ~BlockedSignals();
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;

 private:
  sigset_t previous_{};
};

// Starts a thread of Stretto's own, which leaves signals to the program's threads.
STRETTO_API std::thread start_thread(const char* name, std::function<void()> body);

// These throw kSystem unless this many more descriptors can be opened, or threads can be started.
// They are for use before calling a library that would abort, or hide the cause, if they could not.
STRETTO_API void require_descriptors(int count);
STRETTO_API void require_threads(int count);

// Counts the threads of this process that neither start_thread nor a library of Stretto's started.
int program_threads();
// Notes that a library which Stretto uses, such as UCX, has started or ended threads.
void count_library_threads(int change);

// Tells whether the calling process is a forked child of the one that made this object.
class STRETTO_API ForkGuard {
 public:
  ForkGuard();

  bool in_child() const { return forks_ != forks; }

 private:
  // Counts the forks that led to this process. Only a new child writes it, while it has one thread.
  static int forks;

  int forks_ = forks;
};

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb" ::: "memory");
#endif
}

}  // namespace stretto::detail
