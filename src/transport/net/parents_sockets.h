#pragma once

#include <sys/types.h>

#include <functional>
#include <map>

#include "stretto/export.h"

namespace stretto::detail {

// For as long as it lives, this process's children do not inherit another library's TCP sockets. A
// DataLoader's worker that held them would hide its rank's death from the other hosts.
class STRETTO_API ParentsSockets {
 public:
  ParentsSockets();
  ~ParentsSockets();
  ParentsSockets(const ParentsSockets&) = delete;
  ParentsSockets& operator=(const ParentsSockets&) = delete;

  // Runs `open`, and adds the sockets that have been connected or have begun to listen meanwhile.
  void add_opened_by(const std::function<void()>& open);
  // Adds the sockets that this epoll descriptor watches, directly or through others.
  void add_polled_by(int epoll);

 private:
  void add(int descriptor, ino_t inode);

  std::map<int, ino_t> sockets_;  // By descriptor.
};

}  // namespace stretto::detail
