#pragma once

#include <cstdint>
#include <string_view>

#include "call/site.h"

namespace stretto::detail::trace {

// Finds the call site in a stack that PyTorch has recorded: the two innermost frames that are the
// user's. The texts of the frames must outlive it.
class UserFrames {
 public:
  // Takes the frames from the innermost on. Returns false once it needs no more.
  bool add(const SourceLine& frame);

  // It is the same for equal sites, and much cheaper to compute than the site.
  std::uint64_t hash() const;
  SiteText site() const { return {{place_.describe()}, {caller_.describe()}, {}, issuer_}; }

 private:
  SourceLine place_;
  SourceLine caller_;
  Issuer issuer_ = Issuer::kProgram;
};

}  // namespace stretto::detail::trace
