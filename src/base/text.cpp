#include "base/text.h"

#include <rapidjson/encodings.h>
#include <rapidjson/stream.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdio>
#include <cstring>

namespace stretto::detail {

std::string rank_list(std::vector<int> ranks) {
  std::sort(ranks.begin(), ranks.end());
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += cat(first > 0 ? ", " : "", ranks[first]);
    if (last > first) text += cat("-", ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string capitalised(std::string text) {
  text[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(text[0])));
  return text;
}

std::string seconds(std::chrono::nanoseconds duration) {
  return cat(std::round(std::chrono::duration<double>(duration).count() * 1e3) / 1e3, " s");
}

std::string quote(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string quoted = "\"";
  for (const char c : text) {
    const auto code = static_cast<unsigned char>(c);
    if (code < 0x20 || code == 0x7f) {
      quoted += cat("\\x", kHex[code >> 4], kHex[code & 15]);
    } else {
      quoted += c;
    }
  }
  return quoted + '"';
}

std::string clean_text(std::string_view text, std::size_t max_bytes) {
  // The decoder reads up to four bytes without checking for the end.
  const std::string padded = std::string(text.substr(0, max_bytes)) + std::string(4, '\0');
  std::string clean;
  for (std::size_t at = 0; at + 4 < padded.size();) {
    rapidjson::StringStream in(&padded[at]);
    unsigned code = 0;
    const bool valid = rapidjson::UTF8<>::Decode(in, &code);
    const std::size_t bytes = valid ? in.Tell() : 1;
    const bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
    clean += valid && !control ? padded.substr(at, bytes) : "?";
    at += bytes;
  }
  return clean;
}

void copy_text(std::string_view text, char* out, std::size_t capacity) {
  std::size_t length = std::min(text.size(), capacity - 1);
  while (length > 0 && length < text.size() && (text[length] & 0xc0) == 0x80) --length;
  text.copy(out, length);
  out[length] = 0;
}

void warn(std::string_view message) {
  const std::string line = cat("stretto: ", message, "\n");
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace stretto::detail
