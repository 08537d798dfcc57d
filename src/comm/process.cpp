#include "comm/process.h"

#include <pthread.h>

#include <cstdlib>
#include <memory>
#include <mutex>

#include "sched/runtime.h"
#include "stretto/group.h"

namespace stretto {

namespace detail {
namespace {

// The runtime is never destroyed, so that no thread outlives it.
std::mutex runtime_mutex;
Runtime* the_runtime = nullptr;
LanguageHooks* the_hooks = nullptr;

Runtime* existing_runtime() {
  const std::scoped_lock lock(runtime_mutex);
  return the_runtime;
}

void finish_exit_with_status(int status, void* /*argument*/) {
  finish_exit(status == 0 ? ExitState::kClean : ExitState::kError);
}

void forget_runtime_in_child() {
  if (the_runtime != nullptr) the_runtime->endpoint().self()->mapping().make_private();
  the_runtime = nullptr;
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

void finish_exit(ExitState state) {
  if (Runtime* const runtime = existing_runtime()) runtime->finish_exit(state);
}

}  // namespace detail

std::shared_ptr<void> shared_memory(std::size_t bytes) {
  return detail::process_runtime().endpoint().heap().allocate(bytes);
}

}  // namespace stretto
