#include "cuda/watchdog.h"

#include "base/errors.h"
#include "cuda/detached.h"
#include "record/annotation.h"
#include "sched/runtime.h"

namespace stretto::detail::cuda {
namespace {

constexpr Duration kShortestPause = std::chrono::microseconds(100);
constexpr Duration kLateAfter = std::chrono::milliseconds(50);

bool has_completed(const std::shared_ptr<InflightOp>& op_in_flight) {
  return op_in_flight->completed.load();
}

}  // namespace

Watchdog::Watchdog(Communicator& control_group, std::shared_ptr<Device> device)
    : control_group_(control_group),
      device_(std::move(device)),
      thread_(start_thread("stretto-watch", [this] { run(); })) {}

void Watchdog::add(std::shared_ptr<InflightOp> op_in_flight) {
  if (op_in_flight->captured) has_graphs_.store(true);
  const std::scoped_lock lock(mutex_);
  ops_in_flight_.push_back(std::move(op_in_flight));
  if (dozing_) changed_.notify_one();
}

std::shared_ptr<NcclGroup> Watchdog::adopt(std::shared_ptr<NcclGroup> group) {
  const std::scoped_lock lock(mutex_);
  return nccl_groups_.emplace_back(std::move(group));
}

std::uint64_t* Watchdog::status_word() {
  if (status_.load() == nullptr) status_.store(device_->new_status_word());
  return status_.load();
}

void Watchdog::sweep() {
  std::vector<std::shared_ptr<const void>> owners;  // Dropped after the locks are gone.
  const std::scoped_lock lock(mutex_);
  std::erase_if(ops_in_flight_, [&](const auto& op_in_flight) {
    if (!op_in_flight->completed.load()) return false;
    const std::scoped_lock own(op_in_flight->mutex);
    // A capture goes on until the wait, and so must not reuse the memory before it.
    if (!op_in_flight->captured) owners.push_back(std::move(op_in_flight->owner));
    return true;
  });
}

bool Watchdog::is_idle() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(ops_in_flight_, has_completed);
}

void Watchdog::drain(const std::function<void()>& check) {
  const auto start = Clock::now();
  const auto goes_on = [&] {
    check();
    return !control_group_.failure();
  };
  const auto is_worth_waiting_for = [&](const auto& op_in_flight) {
    return !op_in_flight->completed.load() &&
           (op_in_flight->header->done() || Clock::now() - start < kClosingGrace);
  };
  for (; goes_on(); std::this_thread::sleep_for(kShortestPause)) {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::none_of(ops_in_flight_, is_worth_waiting_for)) break;
  }
  if (!has_graphs_.load() || !is_idle()) return;
  run_detached([device = device_] { device->synchronize_all(); },
               [&] { return goes_on() && Clock::now() - start < control_group_.timeout(); });
}

Error Watchdog::fail(const Error& cause) {
  control_group_.fail(
      cause.kind(),
      cat("rank ", control_group_.global_ranks()[control_group_.rank()], " ", cause.what()));
  const auto failure = control_group_.failure();
  return failure ? failure->error() : cause;
}

void Watchdog::stop() {
  std::call_once(stopped_, [&] {
    for (const auto end = Clock::now() + kClosingGrace; !is_idle() && Clock::now() < end;)
      std::this_thread::sleep_for(kShortestPause);
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_one();
    thread_.join();
  });
}

void Watchdog::run() {
  const Annotated hidden({.hidden = true});
  Duration pause = kShortestPause;
  for (std::unique_lock lock(mutex_); !stopping_;
       changed_.wait_for(lock, dozing_ ? kTick : pause)) {
    std::vector<std::shared_ptr<InflightOp>> ops_in_flight;
    std::ranges::remove_copy_if(ops_in_flight_, std::back_inserter(ops_in_flight), has_completed);
    lock.unlock();
    const bool failed = control_group_.failure().has_value();
    try {
      if (failed) abort_device();
      look(ops_in_flight, failed);
    } catch (const Error& error) {
      fail(error);
      for (const auto& op_in_flight : ops_in_flight)
        op_in_flight->completed.store(failed || op_in_flight->completed.load());
    }
    const bool moved = ops_in_flight.empty() || ops_in_flight[0]->completed.load();
    pause = moved ? kShortestPause : std::min(pause * 9 / 8, kTick);
    lock.lock();
    dozing_ = ops_in_flight.empty() && std::ranges::all_of(ops_in_flight_, has_completed);
  }
  try {
    keep_probe(false);
    abort_device();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is over either way.
  }
}

// A flight lands only when the device is done with its memory, even after a failure.
void Watchdog::look(const std::vector<std::shared_ptr<InflightOp>>& ops_in_flight, bool failed) {
  const auto now = Clock::now();
  bool late = false;
  bool all_agreed = true;
  for (const auto& op_in_flight : ops_in_flight) {
    all_agreed &= op_in_flight->header->done();
    std::unique_lock lock(op_in_flight->mutex);
    const bool finished = op_in_flight->launched && (!op_in_flight->end || op_in_flight->captured ||
                                                     device_->is_done(op_in_flight->end));
    lock.unlock();
    if (!op_in_flight->header->done()) continue;
    if (!op_in_flight->agreed_at) op_in_flight->agreed_at = now;
    const Duration waited = now - op_in_flight->agreed_at.value_or(now);
    if (!finished && !failed && waited > control_group_.timeout()) {
      throw Error(
          ErrorKind::kTimeout,
          cat("timed out after ", seconds(control_group_.timeout()), " in ", op_in_flight->text,
              op_in_flight->is_send
                  ? ": its receive has not been issued, or its GPU is stuck"
                  : ", which all ranks have issued but its GPU has not finished"));
    }
    late |= !finished && waited > kLateAfter;
    if (!finished) continue;
    if (const std::uint64_t entry = op_in_flight->entry.load()) {
      control_group_.runtime().record().add(
          record::Kind::kEnd, entry, -1,
          failed ? std::optional(ErrorKind::kAborted) : std::nullopt);
    }
    op_in_flight->completed.store(true);
  }
  if (failed) return;
  // The headers tell a better story, if they have one.
  if (all_agreed) check_kernels();
  keep_probe(late || has_graphs_.load());
  std::unique_lock lock(mutex_);
  const auto groups = late ? nccl_groups_ : decltype(nccl_groups_)();
  lock.unlock();
  for (const auto& group : groups) group->check_health();
}

void Watchdog::check_kernels() const {
  std::uint64_t* const word = status_.load();
  const std::uint64_t status = word != nullptr ? std::atomic_ref(*word).load() : 0;
  const int peer =
      control_group_.global_ranks()[std::min<std::size_t>(status >> 8, control_group_.size() - 1)];
  if (static_cast<Status>(status) == Status::kTimedOut) {
    throw Error(ErrorKind::kTimeout, cat("timed out after ", seconds(control_group_.timeout()),
                                         " in all_reduce on its GPU, waiting for rank ", peer));
  }
  if (static_cast<Status>(status) == Status::kMismatch) {
    throw Error(ErrorKind::kMismatch,
                cat("ran an all_reduce of another count or dtype on its GPU than rank ", peer,
                    "; their graphs may differ"));
  }
}

// A rank may die after it has posted its header, or between replays of a graph. A receive from any
// source fails then. A send to this rank itself ends it.
void Watchdog::keep_probe(bool wanted) {
  if (wanted == (probe_ != nullptr) || control_group_.size() == 1) return;
  Call call(
      {.op = wanted ? Op::kRecv : Op::kSend, .root = wanted ? kAnySource : control_group_.rank()});
  call.tag = kProbeTag;
  call.only_deaths = true;
  const auto task = control_group_.submit(
      TaskKind::kTransfer, std::make_unique<SingleCall>(call, control_group_.size(), nullptr));
  task->poll();
  probe_ = wanted ? task : nullptr;
}

void Watchdog::abort_device() {
  std::uint64_t fine = 0;
  if (std::uint64_t* word = status_.load())
    std::atomic_ref(*word).compare_exchange_strong(fine,
                                                   static_cast<std::uint64_t>(Status::kAborted));
  std::unique_lock lock(mutex_);
  const auto groups = std::exchange(nccl_groups_, {});
  lock.unlock();
  const auto deadline = Clock::now() + 3 * kClosingGrace;
  for (const auto& group : groups) {
    run_detached(
        [device = device_, group] { device->with_nccl([&](const Nccl&) { group->abort(); }); },
        [&] { return Clock::now() < deadline; });
  }
}

}  // namespace stretto::detail::cuda
