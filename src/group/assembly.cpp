#include "group/assembly.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>

#include "collectives/host_communicator.h"
#include "runtime/recorder.h"
#include "runtime/runtime.h"

namespace stretto {
namespace detail {
namespace {

// The runtime is never destroyed, so that no thread outlives it. A forked child makes its own.
std::mutex mutex;
Runtime* runtime = nullptr;
Program* program = nullptr;

Runtime* existing_runtime() {
  const std::scoped_lock lock(mutex);
  return runtime;
}

Runtime& process_runtime() {
  [[maybe_unused]] static const bool registered = [] {
    const auto in_child = [] {
      if (runtime != nullptr) runtime->node().self()->mapping().make_private();
      runtime = nullptr;
      mutex.unlock();
    };
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, in_child);
    on_exit([](int status, void*) { leave(status == 0 ? Life::kLeft : Life::kCrashed); }, nullptr);
    return true;
  }();
  const std::scoped_lock lock(mutex);
  if (runtime == nullptr) {
    runtime = new Runtime;
    if (program != nullptr) runtime->set_program(*program);
  }
  return *runtime;
}

}  // namespace

std::shared_ptr<Communicator> join(Setup setup) {
  if (setup.runtime == nullptr) setup.runtime = &process_runtime();
  return with_recorder(HostCommunicator::join(std::move(setup)));
}

void set_program(Program& new_program) {
  const std::scoped_lock lock(mutex);
  program = &new_program;
  if (runtime != nullptr) runtime->set_program(new_program);
}

void expect_end(Life end) {
  if (Runtime* current = existing_runtime()) current->expect_end(end);
}

void leave(Life end) {
  if (Runtime* current = existing_runtime()) current->leave(end);
}

}  // namespace detail

std::shared_ptr<void> shared_memory(std::size_t bytes) {
  return detail::process_runtime().node().heap().allocate(bytes);
}

}  // namespace stretto
