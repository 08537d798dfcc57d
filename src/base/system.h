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

// The threads of this process that start_thread did not start.
int program_threads();

// Remembers which process made it.
class STRETTO_API ForkGuard {
 public:
  ForkGuard();

  bool in_child() const { return forks_ != forks; }

 private:
  // Written only in a new child, while it has one thread.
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
