#include "coll/hier/site_summary.h"

#include <algorithm>
#include <string>
#include <vector>

#include "base/wire.h"

namespace stretto::detail {
namespace {

constexpr std::size_t kMaxSitesInSummary = 4;

NetBuffer summary_of(const SitesByRank& sites) {
  std::vector<RanksAtSite> groups = group_by_site(sites);
  groups.resize(std::min(groups.size(), kMaxSitesInSummary));
  const std::string bytes = wire::encode(groups);
  return {bytes.data(), bytes.size()};
}

}  // namespace

std::size_t SiteSummarizer::max_bytes() const {
  const std::vector<RanksAtSite> without_ranks(kMaxSitesInSummary);
  return wire::encode(without_ranks).size() + group_size_ * sizeof(int);
}

NetBuffer SiteSummarizer::own(int global_rank, Site site) {
  return summary_of({{global_rank, text_of_site(site.index())}});
}

NetBuffer SiteSummarizer::merge(std::span<const NetBuffer> summaries) {
  SitesByRank sites;
  for (const NetBuffer& summary : summaries) sites.merge(sites_in(summary));
  return summary_of(sites);
}

SitesByRank SiteSummarizer::sites_in(const NetBuffer& summary) {
  SitesByRank sites;
  for (const auto& [ranks, site] : wire::decode<std::vector<RanksAtSite>>(summary.text())) {
    for (const int rank : ranks) sites[rank] = site;
  }
  return sites;
}

}  // namespace stretto::detail
