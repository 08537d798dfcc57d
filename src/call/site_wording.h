#pragma once

// The lines about call sites that follow the first line of a message.

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "call/site.h"

namespace stretto::detail {

// By global rank.
using SitesByRank = std::map<int, SiteText>;

// Global ranks whose calls come from one site.
struct RanksAtSite {
  static auto fields(auto& self) { return std::tie(self.ranks, self.site); }

  std::vector<int> ranks;
  SiteText site;
};

// Leaves the unknown sites out. The smallest set of ranks comes first.
std::vector<RanksAtSite> group_by_site(const SitesByRank& sites);

// "\n  rank 1 called from train.py:88 in step" for each site, and then the usual cure if a call is
// DDP's or FSDP's.
std::string describe_sites(const SitesByRank& sites);

// `group "dp", call 3: rank 0 called from a.py:5; rank 1 called from a.py:7`. It is empty unless
// two known sites differ.
std::string describe_parting(const std::string& where, const SitesByRank& sites);

// The lines that show these results of describe_parting, which are in the order of time.
std::string describe_partings(const std::vector<std::string>& partings);

}  // namespace stretto::detail
