#include "shm/published_text.h"

#include <atomic>
#include <vector>

#include "base/text.h"

namespace stretto::detail {

TextLocation PublishedText::write(std::string_view text) {
  std::vector<std::uint64_t> words(divide_up(text.size(), sizeof(std::uint64_t)));
  text.copy(reinterpret_cast<char*>(words.data()), text.size());
  if (text.size() > range_.bytes) range_ = arena_.allocate(2 * text.size(), 2 * text.size());
  auto* const shared = arena_.mapping()->at<std::uint64_t>(range_.offset);
  for (std::size_t i = 0; i < words.size(); ++i) {
    std::atomic_ref(shared[i]).store(words[i], std::memory_order_relaxed);
  }
  return {range_.offset, text.size(), hash_of(text)};
}

std::optional<std::string> PublishedText::read(Mapping& arena, const TextLocation& location) {
  std::vector<std::uint64_t> words(divide_up(location.bytes, sizeof(std::uint64_t)));
  auto* const shared = arena.at<std::uint64_t>(location.offset);
  for (std::size_t i = 0; i < words.size(); ++i) {
    words[i] = std::atomic_ref(shared[i]).load(std::memory_order_relaxed);
  }
  std::string text(reinterpret_cast<const char*>(words.data()), location.bytes);
  if (hash_of(text) != location.hash) return std::nullopt;
  return text;
}

}  // namespace stretto::detail
