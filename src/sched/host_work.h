#pragma once

#include <functional>
#include <memory>

#include "call/streams.h"
#include "sched/task.h"

namespace stretto::detail {

// What a named stream can hold besides calls. When one of these fails, what was issued on its
// stream before a wait reported the error fails with it, and so do the groups of those calls. A
// failed call fails only the host work and events that follow it, so that other groups go on.

// Runs `work` on the pool in its turn. It may block, but not for a later task of the same stream.
std::shared_ptr<Task> run_on_host(Runtime& runtime, StreamId stream, std::function<void()> work);

// Returns a task that is done when everything before it on the stream is done, except for sends and
// receives.
std::shared_ptr<Task> record_event(Runtime& runtime, StreamId stream);

// Holds the stream up until `event`, which may be any task, is done. Passes its error on.
std::shared_ptr<Task> await_event(Runtime& runtime, StreamId stream, std::shared_ptr<Task> event);

}  // namespace stretto::detail
