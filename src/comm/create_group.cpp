#include "comm/create_group.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>

#include "base/errors.h"
#include "base/numbers.h"
#include "collectives/host_communicator.h"
#include "collectives/rendezvous.h"
#include "hosts/multi_host_communicator.h"
#include "hosts/multi_host_group.h"
#include "hosts/net_bootstrap.h"
#include "sched/recorder.h"
#include "sched/runtime.h"

namespace stretto {
namespace detail {
namespace {

// The runtime is never destroyed, so that no thread outlives it. A forked child makes its own.
std::mutex mutex;
Runtime* runtime = nullptr;
LanguageHooks* program = nullptr;

Runtime* existing_runtime() {
  const std::scoped_lock lock(mutex);
  return runtime;
}

Runtime& process_runtime() {
  [[maybe_unused]] static const bool registered = [] {
    const auto in_child = [] {
      if (runtime != nullptr) runtime->endpoint().self()->mapping().make_private();
      runtime = nullptr;
      mutex.unlock();
    };
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, in_child);
    on_exit([](int status, void*) { leave(status == 0 ? ExitState::kClean : ExitState::kError); },
            nullptr);
    return true;
  }();
  const std::scoped_lock lock(mutex);
  if (runtime == nullptr) {
    runtime = new Runtime;
    if (program != nullptr) runtime->set_hooks(*program);
  }
  return *runtime;
}

void complete(Setup& setup) {
  setup.runtime->check_not_forked();
  if (setup.size < 1 || setup.size > kMaxRanks) {
    reject("a group's size must be from 1 to ", kMaxRanks, ", not ", setup.size);
  }
  if (setup.rank < 0 || setup.rank >= setup.size) {
    reject("rank ", setup.rank, " is out of range; the group has ranks 0 to ", setup.size - 1);
  }
  setup.known.resize(setup.size);
  if (setup.global_ranks.empty()) {
    setup.global_ranks = iota(setup.size);
  }
}

std::shared_ptr<Communicator> assemble(Setup& setup) {
  if (setup.store != nullptr) {
    try {
      return HostCommunicator::join(setup);
    } catch (const SeveralHosts& several) {
      if (!setup.connect) {
        throw Error(ErrorKind::kSystem, cat("group ", quote(setup.options.name),
                                            ", set-up: its ranks are on several hosts, so it must "
                                            "be made with group_from_mpi"));
      }
      introduce(setup, setup.connect(several.key));
    }
  } else if (setup.connect && !setup.network) {
    introduce(setup, setup.connect(""));
  }
  setup.connect = nullptr;
  const bool spans_hosts = setup.network && topology_of(setup).hosts() > 1;
  return spans_hosts ? join_across_hosts(setup) : HostCommunicator::join(setup);
}

}  // namespace

std::shared_ptr<Communicator> join(Setup setup) {
  if (setup.runtime == nullptr) setup.runtime = &process_runtime();
  complete(setup);
  setup.runtime->release_retired();
  auto group = assemble(setup);
  setup.runtime->enrol(group);
  return with_recorder(std::move(group));
}

void set_hooks(LanguageHooks& new_program) {
  const std::scoped_lock lock(mutex);
  program = &new_program;
  if (runtime != nullptr) runtime->set_hooks(new_program);
}

void expect_end(ExitState end) {
  if (Runtime* current = existing_runtime()) current->expect_end(end);
}

void leave(ExitState end) {
  if (Runtime* current = existing_runtime()) current->leave(end);
}

}  // namespace detail

std::shared_ptr<void> shared_memory(std::size_t bytes) {
  return detail::process_runtime().endpoint().heap().allocate(bytes);
}

}  // namespace stretto
