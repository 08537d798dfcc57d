#include "cuda/watch.h"

#include "base/errors.h"
#include "cuda/aside.h"
#include "runtime/annotation.h"
#include "runtime/runtime.h"

namespace stretto::detail::cuda {
namespace {

constexpr Duration kShortestPause = std::chrono::microseconds(100);
constexpr Duration kLateAfter = std::chrono::milliseconds(50);

bool has_landed(const std::shared_ptr<Flight>& flight) { return flight->landed.load(); }

}  // namespace

Watch::Watch(Communicator& headers, std::shared_ptr<Device> device)
    : headers_(headers),
      device_(std::move(device)),
      setup_(headers.whole()),
      thread_(start_thread("stretto-watch", [this] { run(); })) {}

void Watch::add(std::shared_ptr<Flight> flight) {
  if (flight->captured) has_graphs_.store(true);
  const std::scoped_lock lock(mutex_);
  flights_.push_back(std::move(flight));
  if (dozing_) changed_.notify_one();
}

std::shared_ptr<NcclGroup> Watch::adopt(std::shared_ptr<NcclGroup> group) {
  const std::scoped_lock lock(mutex_);
  return nccl_groups_.emplace_back(std::move(group));
}

std::uint64_t* Watch::status_word() {
  if (status_.load() == nullptr) status_.store(device_->new_status_word());
  return status_.load();
}

void Watch::sweep() {
  std::vector<std::shared_ptr<const void>> owners;  // Dropped after the locks are gone.
  const std::scoped_lock lock(mutex_);
  std::erase_if(flights_, [&](const auto& flight) {
    if (!flight->landed.load()) return false;
    const std::scoped_lock own(flight->mutex);
    // A capture goes on until the wait, and so must not reuse the memory before it.
    if (!flight->captured) owners.push_back(std::move(flight->owner));
    return true;
  });
}

bool Watch::is_idle() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::all_of(flights_, has_landed);
}

void Watch::drain(const std::function<void()>& check) {
  const auto start = Clock::now();
  const auto goes_on = [&] {
    check();
    return !headers_.failure();
  };
  const auto is_worth_waiting_for = [&](const auto& flight) {
    return !flight->landed.load() &&
           (flight->header->done() || Clock::now() - start < kClosingGrace);
  };
  for (; goes_on(); std::this_thread::sleep_for(kShortestPause)) {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::none_of(flights_, is_worth_waiting_for)) break;
  }
  if (!has_graphs_.load() || !is_idle()) return;
  run_aside([device = device_] { device->synchronize_all(); },
            [&] { return goes_on() && Clock::now() - start < headers_.timeout(); });
}

Error Watch::fail(const Error& cause) {
  headers_.fail(cause.kind(), cat("rank ", setup_.global_ranks[setup_.rank], " ", cause.what()));
  return headers_.failure().value_or(cause);
}

void Watch::stop() {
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

void Watch::run() {
  const Annotated hidden({.hidden = true});
  Duration pause = kShortestPause;
  for (std::unique_lock lock(mutex_); !stopping_;
       changed_.wait_for(lock, dozing_ ? kTick : pause)) {
    std::vector<std::shared_ptr<Flight>> flights;
    std::ranges::remove_copy_if(flights_, std::back_inserter(flights), has_landed);
    lock.unlock();
    const bool failed = headers_.failure().has_value();
    try {
      if (failed) abort_device();
      look(flights, failed);
    } catch (const Error& error) {
      fail(error);
      for (const auto& flight : flights) flight->landed.store(failed || flight->landed.load());
    }
    const bool moved = flights.empty() || flights[0]->landed.load();
    pause = moved ? kShortestPause : std::min(pause * 9 / 8, kTick);
    lock.lock();
    dozing_ = flights.empty() && std::ranges::all_of(flights_, has_landed);
  }
  try {
    keep_probe(false);
    abort_device();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is over either way.
  }
}

// A flight lands only when the device is done with its memory, even after a failure.
void Watch::look(const std::vector<std::shared_ptr<Flight>>& flights, bool failed) {
  const auto now = Clock::now();
  bool late = false;
  bool all_agreed = true;
  for (const auto& flight : flights) {
    all_agreed &= flight->header->done();
    std::unique_lock lock(flight->mutex);
    const bool finished =
        flight->launched && (!flight->end || flight->captured || device_->is_done(flight->end));
    lock.unlock();
    if (!flight->header->done()) continue;
    if (!flight->agreed_at) flight->agreed_at = now;
    const Duration waited = now - flight->agreed_at.value_or(now);
    if (!finished && !failed && waited > headers_.timeout()) {
      throw Error(
          ErrorKind::kTimeout,
          cat("timed out after ", seconds(headers_.timeout()), " in ", flight->text,
              flight->is_send ? ": its receive has not been issued, or its GPU is stuck"
                              : ", which all ranks have issued but its GPU has not finished"));
    }
    late |= !finished && waited > kLateAfter;
    if (!finished) continue;
    if (const std::uint64_t entry = flight->entry.load()) {
      setup_.runtime->record().add(record::Kind::kEnd, entry, -1,
                                   failed ? std::optional(ErrorKind::kAborted) : std::nullopt);
    }
    flight->landed.store(true);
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

void Watch::check_kernels() const {
  std::uint64_t* const word = status_.load();
  const std::uint64_t status = word != nullptr ? std::atomic_ref(*word).load() : 0;
  const int peer = setup_.global_ranks[std::min<std::size_t>(status >> 8, setup_.size - 1)];
  if (static_cast<Status>(status) == Status::kTimedOut) {
    throw Error(ErrorKind::kTimeout, cat("timed out after ", seconds(headers_.timeout()),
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
void Watch::keep_probe(bool wanted) {
  if (wanted == (probe_ != nullptr) || headers_.size() == 1) return;
  Call call({.op = wanted ? Op::kRecv : Op::kSend, .root = wanted ? kAnySource : headers_.rank()});
  call.tag = kProbeTag;
  call.only_deaths = true;
  const auto task = headers_.submit(TaskKind::kTransfer,
                                    std::make_unique<SingleJob>(call, headers_.size(), nullptr));
  task->poll();
  probe_ = wanted ? task : nullptr;
}

void Watch::abort_device() {
  std::uint64_t fine = 0;
  if (std::uint64_t* word = status_.load())
    std::atomic_ref(*word).compare_exchange_strong(fine,
                                                   static_cast<std::uint64_t>(Status::kAborted));
  std::unique_lock lock(mutex_);
  const auto groups = std::exchange(nccl_groups_, {});
  lock.unlock();
  const auto deadline = Clock::now() + 3 * kClosingGrace;
  for (const auto& group : groups) {
    run_aside(
        [device = device_, group] { device->with_nccl([&](const Nccl&) { group->abort(); }); },
        [&] { return Clock::now() < deadline; });
  }
}

}  // namespace stretto::detail::cuda
