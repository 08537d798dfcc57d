#pragma once

#include <cstddef>
#include <memory>

#include "sched/communicator.h"
#include "sched/language_hooks.h"
#include "shm/liveness.h"
#include "stretto/group.h"

// Puts groups together on the process's one runtime. The bindings enter the core through here.
namespace stretto::detail {

// Blocks until all ranks have met. A null runtime in `setup` means the process's.
STRETTO_API std::shared_ptr<Communicator> join(Setup setup);

// For the process's runtime, present or future. It must live for ever.
STRETTO_API void set_hooks(LanguageHooks& program);

// Says how the process will have ended if it now vanishes without calling `leave`.
STRETTO_API void expect_end(ExitState end);

// Closes every group, and tells the peers that this process is gone. Exit does it too.
STRETTO_API void leave(ExitState end);

// For code that makes its own communicator.
struct GroupAccess {
  static Group wrap(std::shared_ptr<Communicator> communicator) {
    return Group(std::move(communicator));
  }
  static Communicator& communicator(const Group& group) { return group.communicator(); }
};

}  // namespace stretto::detail
