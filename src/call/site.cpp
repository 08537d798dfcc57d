#include "call/site.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <map>
#include <mutex>

#include "base/numbers.h"
#include "base/wire.h"

namespace stretto::detail {
namespace {

constexpr std::size_t kMaxSites = std::size_t{1} << Site::kIndexBits;
constexpr std::size_t kMaxFileBytes = 100;

struct SiteTable {
  std::mutex mutex;
  std::deque<SiteText> texts = {SiteText()};
  std::map<std::string, Site> known;
};

// It is never destroyed, since calls may be made during the exit. A forked child keeps it.
SiteTable& site_table() {
  static SiteTable* const table = [] {
    const auto unlock = [] { site_table().mutex.unlock(); };
    pthread_atfork([] { site_table().mutex.lock(); }, unlock, unlock);
    return new SiteTable;
  }();
  return *table;
}

// Hosts may keep the program in different folders, so only the file's own name counts. The line is
// added last, so that no two lines of a file have the same hash.
std::uint64_t hash_line(const SourceLine& source) {
  return mix64(hash_of(source.base_name())) + source.line;
}

}  // namespace

Issuer issuer_in_pytorch(std::string_view file, std::string_view function) {
  if (file.starts_with("distributed/fsdp/")) return Issuer::kFsdp;
  if (file.starts_with("distributed/algorithms/ddp_comm_hooks/")) return Issuer::kDdp;
  if (file != "nn/parallel/distributed.py") return Issuer::kProgram;
  // A flight-recorder dump names a method without its class.
  const bool constructs = function == "DistributedDataParallel.__init__" || function == "__init__";
  return constructs ? Issuer::kDdpConstructor : Issuer::kDdp;
}

std::string SiteText::describe(bool with_caller) const {
  std::string text(place.view());
  if (with_caller && !caller.view().empty()) text += cat(", under ", caller.view());
  if (issuer != Issuer::kProgram)
    text += issuer == Issuer::kFsdp ? ", through FSDP" : ", through DDP";
  if (!thread.view().empty()) text += cat(", on thread ", quote(thread.view()));
  return text;
}

std::string SourceLine::describe() const {
  if (file.empty()) return "";
  // A long path loses its start, because its end says more.
  const std::string_view end = file.substr(file.size() - std::min(file.size(), kMaxFileBytes));
  return cat(end.size() < file.size() ? "..." : "", clean_text(end), ":", line,
             function.empty() ? "" : " in ", clean_text(function, kMaxFileBytes));
}

Site intern_site(const SourceLine& place, const SourceLine& caller, std::string_view thread,
                 Issuer issuer) {
  SiteText text = {{place.describe()}, {caller.describe()}, {clean_text(thread)}, issuer};
  const std::uint64_t hash = hash_line(place) + mix64(hash_line(caller));
  SiteTable& table = site_table();
  const std::scoped_lock lock(table.mutex);
  // A program that starts a thread for each step must not fill the table with their names.
  if (table.texts.size() > kMaxSites / 2 && !thread.empty()) text.thread = {"?"};
  const std::string key = wire::encode(text);
  if (const auto found = table.known.find(key); found != table.known.end()) return found->second;
  if (table.texts.size() == kMaxSites) return {};
  const Site site(table.texts.size() << Site::kLineBits | Site(hash).line());
  table.texts.push_back(text);
  return table.known[key] = site;
}

std::size_t count_sites() {
  const std::scoped_lock lock(site_table().mutex);
  return site_table().texts.size();
}

SiteText text_of_site(std::uint16_t index) {
  const std::scoped_lock lock(site_table().mutex);
  return site_table().texts.at(index);
}

std::string name_of_this_thread() {
  if (gettid() == getpid()) return "";
  Text<16> name;
  pthread_getname_np(pthread_self(), name.bytes.data(), name.bytes.size());
  // A thread that has not been given a name has the program's.
  const bool is_named = !std::string_view(program_invocation_short_name).starts_with(name.view());
  return is_named ? std::string(name.view()) : std::to_string(gettid());
}

}  // namespace stretto::detail
