#pragma once

#include <cstdint>

#include "shm/liveness.h"
#include "stretto/export.h"

namespace stretto::detail {

// The stages of a process's exit, in order. Every hook gets a stage before any gets the next.
enum class ExitStage : std::uint8_t {
  kDrain,       // Work in flight may still finish.
  kAnnounce,    // Peers are told that the process makes no more calls.
  kClose,       // Groups are closed, which cancels their work.
  kDisconnect,  // The exit status is known, and nothing is sent afterwards.
};

// Something that has to act when the process exits.
class STRETTO_API ExitHook {
 public:
  virtual ~ExitHook() = default;
  virtual void on_exit(ExitStage stage, ExitState state) = 0;
};

}  // namespace stretto::detail
