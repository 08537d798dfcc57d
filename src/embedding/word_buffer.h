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
  std::size_t words() const { return bytes_.size() / sizeof(float); }

  template <class Value>
  void append(std::span<const Value> values) {
    static_assert(sizeof(Value) % sizeof(float) == 0);
    const auto bytes = std::as_bytes(values);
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

// Finishes one writer for each rank.
inline std::vector<WordBuffer> finish_all(std::vector<WordWriter> writers) {
  std::vector<WordBuffer> buffers;
  buffers.reserve(writers.size());
  for (WordWriter& writer : writers) buffers.push_back(std::move(writer).finish());
  return buffers;
}

// Reads what a WordWriter wrote.
class WordReader {
 public:
  explicit WordReader(const WordBuffer& buffer) : data_(buffer.floats()), words_(buffer.words) {}

  bool at_end() const { return position_ == words_; }
  std::size_t position() const { return position_; }

  // The writer must have put values of eight bytes at an even position.
  template <class Value>
  std::span<const Value> take(std::size_t count) {
    const std::span values(reinterpret_cast<const Value*>(data_ + position_), count);
    position_ += values.size_bytes() / sizeof(float);
    return values;
  }
  std::uint32_t take_number() { return take<std::uint32_t>(1)[0]; }

 private:
  const float* data_;
  std::size_t words_;
  std::size_t position_ = 0;
};

}  // namespace stretto::detail::embedding
