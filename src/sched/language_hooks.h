#pragma once

#include "stretto/export.h"

namespace stretto::detail {

// What the runtime needs to know about the program that it serves. These are the answers for C++;
// the PyTorch adapter has Python's.
class STRETTO_API LanguageHooks {
 public:
  virtual ~LanguageHooks() = default;

  // Called every tick by a waiting caller. Throws to end the wait.
  virtual void check_interrupt() {}

  // Whether no thread but the calling one could make a call.
  virtual bool single_threaded();

  // Called every tick by the progress thread. True once, when an interrupt cannot reach the program
  // because it waits outside Stretto, presumably for a future of ours.
  virtual bool has_undelivered_interrupt() { return false; }
};

}  // namespace stretto::detail
