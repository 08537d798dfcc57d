#pragma once

#include <map>

#include "base/stopwatch.h"
#include "bootstrap/bootstrap.h"
#include "group/consensus.h"

namespace stretto::detail {

// A rank that has not answered for this long is suspected. Its program plays no part in answering.
inline constexpr Duration kSilenceLimit = std::chrono::seconds(5);

// Reads the votes of a group's other ranks, and is the failure detector of its consensus. A rank on
// this host is read from its memory, and any other is asked through the network. A rank is
// suspected if it has left or lost its connection, or has been silent or stopped for kSilenceLimit.
class VoteReader {
 public:
  explicit VoteReader(const GroupParts& parts) : parts_(parts), group_(*parts.state) {}

  // It does not wait. For a rank on another host it asks again, and returns the latest answer.
  Voter read(int rank);

  // The longest that any rank has now been silent for.
  Duration longest_silence();

 private:
  bool is_responsive(int rank);

  const GroupParts& parts_;
  GroupState& group_;
  std::map<int, Stopwatch> silent_;  // By rank.
};

}  // namespace stretto::detail
