#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "stretto/export.h"

namespace stretto::detail {

template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

// "rank 3", or "ranks 0, 2-3".
std::string rank_list(std::vector<int> ranks);

// Capitalises the first letter, for the start of a sentence.
std::string capitalised(std::string text);

// "0.25 s", "1800 s".
std::string seconds(std::chrono::nanoseconds duration);

// Returns the text in double quotes, with control characters escaped.
STRETTO_API std::string quote(std::string_view text);

// Returns valid UTF-8 of a bounded length, with a question mark for each control character or
// invalid byte.
STRETTO_API std::string clean_text(std::string_view text, std::size_t max_bytes = 256);

// Copies as much as fits, without splitting a UTF-8 character, and ends it with a zero.
void copy_text(std::string_view text, char* out, std::size_t capacity);

// FNV-1a, which unlike std::hash is the same in every build.
constexpr std::uint64_t hash_of(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

// Text in shared memory, cut to fit.
template <std::size_t kBytes>
struct Text {
  Text() = default;
  Text(std::string_view text) { copy_text(text, bytes.data(), kBytes); }
  std::string_view view() const { return {bytes.data(), strnlen(bytes.data(), kBytes)}; }

  std::array<char, kBytes> bytes{};
};

// Prints a message on standard error, in one piece.
STRETTO_API void warn(std::string_view message);

}  // namespace stretto::detail
