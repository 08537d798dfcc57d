#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "shm/arena.h"

namespace stretto::detail {

// Where a PublishedText is, and the hash of its content. Peers get it through a Published value.
struct TextLocation {
  Offset offset = 0;
  std::uint64_t bytes = 0;
  std::uint64_t hash = 0;
};

// Text of any length in the arena, with one writer at a time, who never waits for a reader.
//
// Every word is accessed atomically, and a reader accepts its copy only if that has the hash in the
// location, so a text that is being replaced is rejected (but for a chance of 2^-64). A range that
// has become too small is never released, so an old location still leads to valid memory. Each
// range is at least twice as large as the one before, which bounds that waste.
class PublishedText {
 public:
  explicit PublishedText(Arena& arena) : arena_(arena) {}

  TextLocation write(std::string_view text);
  static std::optional<std::string> read(Mapping& arena, const TextLocation& location);

 private:
  Arena& arena_;
  Range range_;
};

}  // namespace stretto::detail
