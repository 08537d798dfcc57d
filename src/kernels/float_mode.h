#pragma once

#include <cstdint>

namespace stretto::detail {

// Rounds to nearest and keeps denormals while it lives, whatever mode the thread was in, so that
// every rank computes the same bits.
class StandardFloatMode {
 public:
  StandardFloatMode() : saved_(read()) {
    if ((saved_ & kModeBits) != 0) write(saved_ & ~kModeBits);
  }
  ~StandardFloatMode() {
    if ((saved_ & kModeBits) != 0) write(saved_);
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  using Word = std::uint32_t;
  static constexpr Word kModeBits = 0xe040;  // MXCSR: flush to zero, rounding, denormals are zero.
  static Word read() { return __builtin_ia32_stmxcsr(); }
  static void write(Word word) { asm volatile("ldmxcsr %0" : : "m"(word) : "memory"); }
#elif defined(__aarch64__)
  using Word = std::uint64_t;
  static constexpr Word kModeBits = 0x05c80001;  // FPCR: AHP, FZ, rounding, FZ16, FIZ.
  static Word read() {
    Word word = 0;
    asm volatile("mrs %0, fpcr" : "=r"(word));
    return word;
  }
  static void write(Word word) { asm volatile("msr fpcr, %0" : : "r"(word) : "memory"); }
#else
#error "Stretto supports x86-64 and aarch64"
#endif

  Word saved_;
};

}  // namespace stretto::detail
