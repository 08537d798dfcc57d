#include "call/site_wording.h"

#include <algorithm>
#include <set>

#include "base/text.h"

namespace stretto::detail {
namespace {

constexpr std::size_t kMaxSitesShown = 8;
constexpr std::size_t kMaxSitesOfAParting = 3;
constexpr std::size_t kMaxPartingsShown = 4;

// The caller is shown only where the places alone would not tell two sites apart.
std::string describe_among(const SiteText& site, const std::vector<RanksAtSite>& all) {
  const auto differs_only_in_caller = [&](const RanksAtSite& other) {
    return other.site.place.view() == site.place.view() &&
           other.site.caller.view() != site.caller.view();
  };
  return site.describe(std::ranges::any_of(all, differs_only_in_caller));
}

const char* cure_for(Issuer issuer) {
  switch (issuer) {
    case Issuer::kDdp:
      return "\n  DDP needs the same number of forward and backward passes on every rank. If "
             "the cause is uneven data, use torch.distributed.algorithms.Join.";
    case Issuer::kDdpConstructor:
      return "\n  Every rank must wrap the same model in DDP, at the same point of the program.";
    case Issuer::kFsdp:
      return "\n  FSDP needs every rank to run the same modules in each forward and backward pass. "
             "Join does not work with it, so for uneven data, pad or drop batches.";
    default:
      return "";
  }
}

}  // namespace

std::vector<RanksAtSite> group_by_site(const SitesByRank& sites) {
  std::vector<RanksAtSite> groups;
  std::map<std::string, std::size_t> positions;
  for (const auto& [rank, site] : sites) {
    if (!site.is_known()) continue;
    const auto [position, is_new] = positions.try_emplace(site.describe(true), groups.size());
    if (is_new) groups.push_back({{}, site});
    groups[position->second].ranks.push_back(rank);
  }
  std::ranges::stable_sort(groups, {}, [](const RanksAtSite& each) { return each.ranks.size(); });
  return groups;
}

std::string describe_sites(const SitesByRank& sites) {
  const std::vector<RanksAtSite> groups = group_by_site(sites);
  std::string text;
  std::set<Issuer> issuers;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    issuers.insert(groups[i].site.issuer);
    if (i >= kMaxSitesShown) continue;
    text += cat("\n  ", rank_list(groups[i].ranks), " called from ",
                describe_among(groups[i].site, groups));
  }
  if (groups.size() > kMaxSitesShown) {
    text += cat("\n  the other ranks called from ", groups.size() - kMaxSitesShown, " more sites");
  }
  for (const Issuer issuer : issuers) text += cure_for(issuer);
  return text;
}

std::string describe_parting(const std::string& where, const SitesByRank& sites) {
  const std::vector<RanksAtSite> groups = group_by_site(sites);
  if (groups.size() < 2) return "";
  std::string text = where + ": ";
  for (std::size_t i = 0; i < std::min(groups.size(), kMaxSitesOfAParting); ++i) {
    text += cat(i > 0 ? "; " : "", rank_list(groups[i].ranks), " called from ",
                describe_among(groups[i].site, groups));
  }
  return groups.size() > kMaxSitesOfAParting ? text + "; and so on" : text;
}

// An early parting is often harmless, such as a broadcast in two branches, so the latest ones are
// shown too.
std::string describe_partings(const std::vector<std::string>& partings) {
  if (partings.empty()) return "";
  std::string text =
      "\n  Earlier, calls from different lines were paired. That is legal, but may be the cause.";
  for (std::size_t i = 0; i < partings.size(); ++i) {
    if (i > 0 && partings.size() - i >= kMaxPartingsShown) continue;
    text +=
        cat("\n  ", i == 0 ? "The ranks first parted in " : "They parted again in ", partings[i]);
  }
  return text;
}

}  // namespace stretto::detail
