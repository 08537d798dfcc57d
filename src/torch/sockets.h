#pragma once

#include <sys/types.h>

#include <functional>
#include <map>

namespace stretto::adapter {

// Keeps the TCP connections that `open` makes from forked children. A DataLoader's worker that held
// them would hide its rank's death from the other hosts.
class ParentsSockets {
 public:
  explicit ParentsSockets(const std::function<void()>& open);
  ~ParentsSockets();
  ParentsSockets(const ParentsSockets&) = delete;
  ParentsSockets& operator=(const ParentsSockets&) = delete;

 private:
  std::map<int, ino_t> sockets_;  // By descriptor.
};

}  // namespace stretto::adapter
