#pragma once

#include <memory>
#include <utility>

#include "comm/communicator.h"
#include "stretto/group.h"

namespace stretto::detail {

// Converts between the public Group and its Communicator, for code that makes its own.
struct GroupAccess {
  static Group wrap(std::shared_ptr<Communicator> communicator) {
    return Group(std::move(communicator));
  }
  static Communicator& communicator(const Group& group) { return group.communicator(); }
};

}  // namespace stretto::detail
