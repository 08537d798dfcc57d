#pragma once

#include <string>
#include <utility>

#include "stretto/export.h"
#include "transport/ucx/ucp.h"

namespace stretto::detail {

// UCX, loaded at run time.
struct UcxLibrary {
  // Loads the system's UCX, or else the one in the file `bundled`, if that is not empty. Throws
  // kSystem with the reasons if there is none that can be used.
  STRETTO_API static const UcxLibrary& load(const std::string& bundled);

  // Throws kSystem, "UCX could not <action>: <reason>", unless the status is kOk.
  void check(ucp::Status status, const char* action) const;

  // See UcxEngine.
  bool needs_probes() const { return version < std::pair(1U, 14U); }

  ucp::Api api{};
  const char* (*status_string)(ucp::Status status) = nullptr;
  std::pair<unsigned, unsigned> version;
  std::string description;  // `UCX 1.13.1 (/usr/lib/libucp.so.0)`.
};

}  // namespace stretto::detail
