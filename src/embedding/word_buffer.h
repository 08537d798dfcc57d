#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "base/numbers.h"
#include "shm/heap.h"

namespace stretto::detail::embedding {

// A range of four-byte words, which are floats or integers. Copies and slices share the memory.
struct WordBuffer {
  std::shared_ptr<void> owner;
  std::byte* data = nullptr;
  std::size_t words = 0;

  float* floats() const { return reinterpret_cast<float*>(data); }
  WordBuffer slice(std::size_t first, std::size_t count) const {
    return {owner, data + first * sizeof(float), count};
  }
};

// Rounds a number of words up to whole cache lines.
constexpr std::size_t padded(std::size_t words) {
  return round_up(words, kCacheLineBytes / sizeof(float));
}

// Allocates uninitialised buffers of the given sizes together, in shared memory, so that peers can
// read them zero-copy.
std::vector<WordBuffer> allocate_buffers(Heap& heap, std::span<const std::size_t> words);

// Allocates zeros in private memory, with huge pages where the system has them.
WordBuffer allocate_table(std::size_t words);

class WordWriter {
 public:
  template <class Word>
  void append(std::span<const Word> words) {
    static_assert(sizeof(Word) == sizeof(float));
    const auto bytes = std::as_bytes(words);
    bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
  }
  void append(std::size_t number) {
    const auto word = static_cast<std::uint32_t>(number);
    append(std::span<const std::uint32_t>(&word, 1));
  }

  WordBuffer finish() && {
    const auto owner = std::make_shared<std::vector<std::byte>>(std::move(bytes_));
    return {owner, owner->data(), owner->size() / sizeof(float)};
  }

 private:
  std::vector<std::byte> bytes_;
};

// Reads what a WordWriter wrote.
class WordReader {
 public:
  explicit WordReader(const WordBuffer& buffer) : next_(buffer.data), left_(buffer.words) {}

  bool at_end() const { return left_ == 0; }

  template <class Word>
  std::span<const Word> take(std::size_t count) {
    const std::span words(reinterpret_cast<const Word*>(next_), count);
    next_ += count * sizeof(Word);
    left_ -= count;
    return words;
  }
  std::uint32_t take_number() { return take<std::uint32_t>(1)[0]; }

 private:
  const std::byte* next_;
  std::size_t left_;
};

}  // namespace stretto::detail::embedding
