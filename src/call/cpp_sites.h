#pragma once

// The sites of calls from C++. Each thread has a cache in front of the process's table of sites.

#include <array>
#include <cstdint>
#include <map>
#include <source_location>
#include <utility>

#include "call/site.h"

namespace stretto::detail {

class CppSites {
 public:
  static Site site_of(const std::source_location& location) {
    if (of_this_thread_ != nullptr) [[likely]] {
      const Recent& recent = of_this_thread_->slot_of(location);
      if (recent.location == key_of(location)) [[likely]] {
        return recent.site;
      }
    }
    return look_up(location);
  }

 private:
  using Key = std::pair<const char*, std::uint32_t>;
  struct Recent {
    Key location;
    Site site;
  };

  static Key key_of(const std::source_location& location) {
    return {location.file_name(), location.line()};
  }
  Recent& slot_of(const std::source_location& location) {
    return recent_[location.line() % recent_.size()];
  }
  static CppSites& make_for_this_thread();
  static Site look_up(std::source_location location);

  std::array<Recent, 256> recent_;
  // Every site that this thread has used. Without it, two lines that share a slot of `recent_`
  // would lock the process's table at every call.
  std::map<Key, Site> all_;

  // The cache is on the heap, because a library that is loaded at run time gets only a little
  // initial-exec TLS.
  [[gnu::tls_model("initial-exec")]] static constinit thread_local CppSites* of_this_thread_;
};

}  // namespace stretto::detail
