// The life of the process's watcher.
#include "torch/watch.h"

#include <cstdlib>
#include <exception>
#include <mutex>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <utility>

#include "torch/device_watch.h"
#include "torch/per_process.h"
#include "torch/python_connect.h"
#include "torch/store.h"
#include "watch/watcher.h"

namespace stretto::adapter {
namespace {

using detail::watch::Watcher;

struct Watch {
  std::shared_ptr<Watcher> watcher;
  std::shared_ptr<CallEnds> ends;
};

struct CurrentWatch {
  Watch get() {
    const std::scoped_lock lock(mutex);
    return watch;
  }
  Watch exchange(Watch next) {
    const std::scoped_lock lock(mutex);
    return std::exchange(watch, std::move(next));
  }

  std::mutex mutex;
  Watch watch;
};

class CancellableStore final : public TorchStore {
 public:
  CancellableStore(c10d::Store& store, const std::atomic<bool>& cancelled)
      : TorchStore(store), cancelled_(cancelled) {}

  std::optional<std::string> get(const std::string& key) override {
    if (cancelled_.load()) throw Error(ErrorKind::kAborted, "its program has ended");
    return TorchStore::get(key);
  }

 private:
  const std::atomic<bool>& cancelled_;
};

// A TCP client serves one thread at a time, even while that waits, so the watcher gets its own.
c10::intrusive_ptr<c10d::Store> own_store(const c10::intrusive_ptr<c10d::Store>& store) {
  auto* const prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  const auto innermost = prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : store;
  const bool is_tcp = dynamic_cast<c10d::TCPStore*>(innermost.get()) != nullptr;
  return c10::make_intrusive<c10d::PrefixStore>("stretto watch", is_tcp ? store->clone() : store);
}

std::shared_ptr<detail::Communicator> join_watchers(const WatchedWorld& world,
                                                    const std::atomic<bool>& cancelled) {
  const auto store = own_store(world.store);
  CancellableStore cancellable(*store, cancelled);
  return detail::Communicator::join(
      {.rank = world.rank,
       .size = world.size,
       .options = {.name = "STRETTO_WATCH", .timeout = world.timeout},
       .own_network_address =
           [&](const std::string& peer) { return own_network_address(store, peer); },
       .bundled_ucx = world.bundled_ucx},
      cancellable, connect_through_gloo(store, world.rank, world.size, world.timeout));
}

}  // namespace

void report_before_termination() {
  static const std::terminate_handler previous = std::set_terminate([] {
    try {
      finish_watching_before_exit(false);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the process is ending in any case.
    }
    if (previous != nullptr) previous();
    std::abort();
  });
}

void start_watching(WatchedWorld world) {
  stop_watching();
  report_before_termination();
  const auto ends = std::make_shared<CallEnds>();
  Watcher::Options options = {.rank = world.rank, .name = "STRETTO_WATCH", .aborts = world.aborts};
  options.join = [world = std::move(world)](const auto& cancelled) {
    return join_watchers(world, cancelled);
  };
  options.on_tick = [ends] { ends->poll(); };
  const auto watcher = std::make_shared<Watcher>(std::move(options));
  ends->set_log(watcher->log());
  per_process<CurrentWatch>().exchange({watcher, ends});
}

void stop_watching() {
  const Watch watch = per_process<CurrentWatch>().exchange({});
  if (!watch.watcher) return;
  watch.watcher->leave();
  watch.ends->drop_works();
}

void finish_watching_before_exit(bool has_succeeded) {
  DeviceWatch::finish_all(has_succeeded);
  if (const auto watcher = per_process<CurrentWatch>().get().watcher) watcher->leave();
}

void watch_group(c10d::ProcessGroup& group, const std::string& id,
                 const std::vector<WatchedBackend>& backends) {
  if (const auto ends = per_process<CurrentWatch>().get().ends)
    add_watch_hooks(group, id, backends, ends);
}

WatchedWait::WatchedWait(const c10d::Work* work, bool has_limit) : has_limit_(has_limit) {
  auto& current = per_process<CurrentWatch>();
  std::unique_lock lock(current.mutex);
  if (!current.watch.watcher) return;
  log_ = current.watch.watcher->log();
  lock.unlock();
  call_ = log_->find(work);
  if (call_ && !has_limit) log_->note_wait(call_);
}

// After a wait with a limit has failed, the call may go on.
void WatchedWait::end(bool succeeded) const {
  if (call_ && (succeeded || !has_limit_)) log_->note_wait_over(call_, succeeded);
}

}  // namespace stretto::adapter
