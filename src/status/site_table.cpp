#include "status/site_table.h"

#include <new>

namespace stretto::detail {

void SharedSites::catch_up(Arena& arena) {
  const std::size_t count = count_sites();
  if (entries_ == 0) entries_ = arena.allocate(sizeof(SiteText) << Site::kIndexBits, 0).offset;
  arena.mapping()->commit(entries_, count * sizeof(SiteText));
  auto* const entries = arena.mapping()->at<SiteText>(entries_);
  for (std::size_t index = count_.load(); index < count; ++index) {
    new (entries + index) SiteText(text_of_site(index));
  }
  count_.store(count, std::memory_order_release);
}

SiteText SharedSites::read(Mapping& arena, std::uint16_t index) const {
  return index != 0 && has(index) ? arena.at<SiteText>(entries_)[index] : SiteText();
}

}  // namespace stretto::detail
