#pragma once

#include <cstdint>
#include <functional>
#include <thread>
#include <utility>

#include "stretto/export.h"

namespace stretto::detail {

// Owns a file descriptor.
class Descriptor {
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
std::uint64_t random_id();

// Starts a thread of Stretto's own, which leaves signals to the program's threads.
STRETTO_API std::thread start_thread(const char* name, std::function<void()> body);

// Throws kSystem unless this many more descriptors can be opened and a thread can be started. It
// is for use before calling a library that would abort if they could not.
STRETTO_API void require_descriptors_and_thread(int descriptors);

// Counts the threads of this process that start_thread did not start.
int program_threads();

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
