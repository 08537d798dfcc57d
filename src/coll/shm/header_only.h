#pragma once

#include <cstddef>

#include "coll/shm/algorithm.h"

namespace stretto::detail {

// A call whose data is on a GPU. Only its header and the name of its stream are compared here.
class HeaderOnlyCollective final : public Algorithm {
 public:
  using Algorithm::Algorithm;

  void stage(std::size_t round) override;
  bool collect(std::size_t round) override;
};

}  // namespace stretto::detail
