#pragma once

// The one runtime that a process's groups share, and the end of that process.

#include <string>
#include <string_view>

#include "base/clock.h"
#include "sched/language_hooks.h"
#include "shm/liveness.h"
#include "stretto/export.h"

namespace stretto::detail {

class Runtime;

// Starts it on first use. A forked child gets one of its own.
Runtime& process_runtime();

// Sets the hooks of the process's runtime, present or future. They must live for ever.
STRETTO_API void set_hooks(LanguageHooks& hooks);

// For a program whose groups must be closed before exit() is called, as Python's must. With
// kExiting, the peers wait for the exit status that exit() or finish_exit then brings. See
// Runtime::begin_exit.
STRETTO_API void begin_exit(ExitState state);

// See ProcessStatus::note_exception. It does nothing in a process that has had no group.
STRETTO_API void note_exception(std::string_view text);

// See Record::add_span. It does nothing in a process that has had no group.
void record_span(std::string_view label, Duration begin);

// Tells the ranks on this host that this process has entered MPI_Finalize, and makes no more calls.
STRETTO_API void announce_mpi_finalize();

// From now on the process exits with the status 1 in place of 0, and prints `reason` as it does.
STRETTO_API void forbid_success(std::string reason);
// Undoes forbid_success.
inline void allow_success() { forbid_success(""); }
// The status with which to exit in place of `status`. If that differs, it prints the reason. An
// exit handler calls it too.
STRETTO_API int final_exit_status(int status);

// Exits with the status 1. The program's threads are stuck, so nothing of the program's runs.
[[noreturn]] STRETTO_API void end_stuck_process();

// Closes every group, and tells the peers that this process is gone. exit() calls it too.
STRETTO_API void finish_exit(ExitState state);

}  // namespace stretto::detail
