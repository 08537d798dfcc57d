#include "comm/process.h"

#include <pthread.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "base/text.h"
#include "sched/runtime.h"
#include "stretto/group.h"

namespace stretto {

namespace detail {
namespace {

// The runtime is never destroyed, so that no thread outlives it.
std::mutex runtime_mutex;
Runtime* the_runtime = nullptr;
LanguageHooks* the_hooks = nullptr;
std::string& reason_to_fail = *new std::string;

Runtime* existing_runtime() {
  const std::scoped_lock lock(runtime_mutex);
  return the_runtime;
}

void finish_exit_with_status(int status, void* /*argument*/) {
  const int final_status = final_exit_status(status);
  finish_exit(final_status == 0 ? ExitState::kClean : ExitState::kError);
  if (final_status == status) return;
  std::fflush(nullptr);
  _exit(final_status);
}

void forget_runtime_in_child() {
  if (the_runtime != nullptr) the_runtime->endpoint().self()->mapping().make_private();
  the_runtime = nullptr;
  reason_to_fail.clear();
  runtime_mutex.unlock();
}

}  // namespace

Runtime& process_runtime() {
  [[maybe_unused]] static const bool registered = [] {
    pthread_atfork([] { runtime_mutex.lock(); }, [] { runtime_mutex.unlock(); },
                   forget_runtime_in_child);
    on_exit(finish_exit_with_status, nullptr);
    return true;
  }();
  const std::scoped_lock lock(runtime_mutex);
  if (the_runtime == nullptr) {
    the_runtime = new Runtime;
    if (the_hooks != nullptr) the_runtime->set_hooks(*the_hooks);
  }
  return *the_runtime;
}

void set_hooks(LanguageHooks& hooks) {
  const std::scoped_lock lock(runtime_mutex);
  the_hooks = &hooks;
  if (the_runtime != nullptr) the_runtime->set_hooks(hooks);
}

void begin_exit(ExitState state) {
  Runtime* const runtime = existing_runtime();
  if (runtime == nullptr) return;
  // Exit handlers run in reverse order, so this one runs before the static objects that the network
  // engine uses are destroyed.
  on_exit(finish_exit_with_status, nullptr);
  runtime->begin_exit(state);
}

void note_exception(std::string_view text) {
  if (Runtime* const runtime = existing_runtime()) runtime->status().note_exception(text);
}

void record_span(std::string_view label, Duration begin) {
  if (Runtime* const runtime = existing_runtime()) runtime->record().add_span(label, begin);
}

void announce_mpi_finalize() {
  if (Runtime* const runtime = existing_runtime()) {
    runtime->endpoint().self()->header().liveness.announce_mpi_finalize();
  }
}

void forbid_success(std::string reason) {
  const std::scoped_lock lock(runtime_mutex);
  reason_to_fail = std::move(reason);
}

int final_exit_status(int status) {
  const std::scoped_lock lock(runtime_mutex);
  if (status != 0 || reason_to_fail.empty()) return status;
  warn(cat("this process exits with the status 1, because ", reason_to_fail));
  return 1;
}

void end_stuck_process() {
  Runtime& runtime = process_runtime();
  runtime.record().note_exit_state(ExitState::kError);
  runtime.endpoint().self()->header().liveness.announce(ExitState::kError, false);
  // The launcher will end the other ranks, which should have the time to print.
  std::this_thread::sleep_for(4 * kTick);
  _exit(1);
}

void finish_exit(ExitState state) {
  if (Runtime* const runtime = existing_runtime()) runtime->finish_exit(state);
}

}  // namespace detail

std::shared_ptr<void> shared_memory(std::size_t bytes) {
  return detail::process_runtime().endpoint().heap().allocate(bytes);
}

}  // namespace stretto
