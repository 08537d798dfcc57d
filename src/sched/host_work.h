#pragma once

#include <functional>
#include <memory>

#include "call/streams.h"
#include "sched/task.h"

namespace stretto::detail {

// Besides calls, a named stream can hold host work and events. If one of those fails, so does
// everything that is issued behind it until a wait has reported the error, and each such call fails
// its group. If a call fails, only the host work and events behind it fail, so that other groups go
// on.

// Runs `work` on the pool in its turn. It may block, but not for a later task of the same stream.
std::shared_ptr<Task> run_on_host(Runtime& runtime, StreamId stream, std::function<void()> work);

// Returns a task that is done when everything before it on the stream is done, except for sends and
// receives.
std::shared_ptr<Task> record_event(Runtime& runtime, StreamId stream);

// Holds the stream up until `event`, which may be any task, is done. Passes its error on.
std::shared_ptr<Task> await_event(Runtime& runtime, StreamId stream, std::shared_ptr<Task> event);

}  // namespace stretto::detail
