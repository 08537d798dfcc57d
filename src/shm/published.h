#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <optional>

namespace stretto::detail {

// A value with one writer at a time, which peers read without ever making the writer wait.
//
// The version is odd during a write. Every word is stored with release and loaded with acquire, so
// a reader that sees any word of a write also sees that write's odd version, or a later one, when
// it checks again. Equal, even versions on both sides of the copy thus mean one whole value. A
// reader gives up after a few tries, because the writer may be stopped or dead.
template <class T>
class Published {
 public:
  using Words = std::array<std::uint64_t, sizeof(T) / 8>;

  void write(const T& value) { write_words(std::bit_cast<Words>(value)); }

  void write_words(const Words& words) {
    const std::uint64_t odd = version_.load(std::memory_order_relaxed) | 1;
    version_.store(odd, std::memory_order_relaxed);
#pragma GCC unroll 8
    for (std::size_t i = 0; i < words.size(); ++i) {
      words_[i].store(words[i], std::memory_order_release);
    }
    version_.store(odd + 1, std::memory_order_release);
  }

  // Returns nothing if nothing has been written, or if a write is under way.
  std::optional<T> read() const {
    for (int attempt = 0; attempt < 16; ++attempt) {
      const std::uint64_t version = version_.load(std::memory_order_acquire);
      if (version == 0) break;
      Words words;
      for (std::size_t i = 0; i < words.size(); ++i) {
        words[i] = words_[i].load(std::memory_order_acquire);
      }
      if (version % 2 == 0 && version == version_.load(std::memory_order_relaxed)) {
        return std::bit_cast<T>(words);
      }
    }
    return std::nullopt;
  }

 private:
  std::atomic<std::uint64_t> version_ = 0;
  std::array<std::atomic<std::uint64_t>, sizeof(T) / 8> words_{};
};

}  // namespace stretto::detail
