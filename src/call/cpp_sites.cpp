#include "call/cpp_sites.h"

#include <pthread.h>

namespace stretto::detail {
namespace {

Site intern_location(const std::source_location& location) {
  const SourceLine line = {location.file_name(), static_cast<int>(location.line())};
  // For the expression `Launch()`, the compiler gives the location of the implicit constructor, and
  // not the caller's.
  if (line.file.empty() || line.file.ends_with("stretto/work.h")) return {};
  return intern_site({line.base_name(), line.line}, {}, name_of_this_thread(), Issuer::kProgram);
}

}  // namespace

[[gnu::tls_model("initial-exec")]] constinit thread_local CppSites* CppSites::of_this_thread_ =
    nullptr;

// A pthread key frees the cache. Unlike the destructor of a thread_local, that leaves it usable in
// the main thread's exit handlers.
CppSites& CppSites::make_for_this_thread() {
  static const pthread_key_t key = [] {
    pthread_key_t made{};
    pthread_key_create(&made,
                       [](void* /*cache*/) { delete std::exchange(of_this_thread_, nullptr); });
    return made;
  }();
  of_this_thread_ = new CppSites;
  pthread_setspecific(key, of_this_thread_);
  return *of_this_thread_;
}

Site CppSites::look_up(std::source_location location) {
  CppSites& cache = of_this_thread_ != nullptr ? *of_this_thread_ : make_for_this_thread();
  const Key key = key_of(location);
  auto found = cache.all_.find(key);
  if (found == cache.all_.end()) found = cache.all_.emplace(key, intern_location(location)).first;
  cache.slot_of(location) = {key, found->second};
  return found->second;
}

}  // namespace stretto::detail
