#pragma once

#include <cstddef>
#include <span>

#include "call/site_wording.h"
#include "transport/net/net_buffer.h"

namespace stretto::detail {

// Makes and merges summaries of the sites from which the ranks have made a call. A summary keeps
// only the first few distinct sites.
class SiteSummarizer {
 public:
  explicit SiteSummarizer(int group_size) : group_size_(group_size) {}

  std::size_t max_bytes() const;
  static NetBuffer own(int global_rank, Site site);
  static NetBuffer merge(std::span<const NetBuffer> summaries);
  static SitesByRank sites_in(const NetBuffer& summary);

 private:
  int group_size_;
};

}  // namespace stretto::detail
