#pragma once

#include "collectives/algorithm.h"

namespace stretto::detail {

using StreamName = Text<kLongestStreamName + 8>;

inline std::string_view device_stream_of(const Call& call) {
  return call.device_stream != nullptr ? *call.device_stream : std::string_view();
}

// Empty if all ranks have named one stream. `call` is in words.
std::string describe_streams(const std::string& call, const std::vector<int>& global_ranks,
                             const std::function<std::string_view(int rank)>& name);

// A call whose data is on a GPU. Only its header and the name of its stream are compared here.
class HeaderOnlyCollective final : public Algorithm {
 public:
  using Algorithm::Algorithm;

  void stage(std::size_t round) override;
  bool collect(std::size_t round) override;
};

}  // namespace stretto::detail
