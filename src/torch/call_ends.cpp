#include "torch/call_ends.h"

#include <utility>

#include "torch/releases.h"

namespace stretto::adapter {
namespace {

using detail::watch::CallState;
using FuturePointer = c10::intrusive_ptr<c10::ivalue::Future>;

// Beyond this many, the oldest polled calls count as unobserved.
constexpr std::size_t kMaxPolled = 256;

// Returns the default value if `get` throws, and then never calls it again.
template <class Get>
auto unless_lacking(std::atomic<bool>& is_lacking, Get get) -> decltype(get()) {
  try {
    if (!is_lacking.load(std::memory_order_relaxed)) return get();
  } catch (const std::exception&) {
    is_lacking.store(true);
  }
  return {};
}

}  // namespace

void CallEnds::observe(const Call& call, const c10::intrusive_ptr<c10d::Work>& work,
                       Backend& backend) {
  if (!work) {
    return log_->note_issued(
        call.handle, {backend.is_stream_ordered ? CallState::kUnobserved : CallState::kFinished,
                      nullptr, call.timeout});
  }
  // getFuture is cheaper than getFutureResult. But a backend with streams completes that future as
  // soon as the call is enqueued, so there it does not show the end.
  const std::size_t kind = call.is_transfer ? 1 : 0;
  FuturePointer future;
  if (!backend.is_stream_ordered) {
    future = unless_lacking(backend.lacks_future.at(kind), [&] { return work->getFuture(); });
  }
  const bool has_result = !future;
  if (!future) {
    future = unless_lacking(backend.lacks_result.at(kind), [&] {
      return may_have_future_result(*work) ? work->getFutureResult() : nullptr;
    });
  }
  // Gloo's sends and receives end only inside their waits, which WatchedWait reports.
  const bool ends_in_wait = !future && !backend.is_stream_ordered && call.is_transfer;
  const bool is_polled = !future && !ends_in_wait && !call.is_on_device;
  detail::Duration timeout = call.timeout;
  if (timeout == detail::Duration()) {
    const auto of_work = unless_lacking(backend.lacks_timeout, [&] { return timeout_of(*work); });
    if (of_work.count() > 0) timeout = detail::limit_from(of_work);
  }
  log_->note_issued(call.handle, {future || ends_in_wait || is_polled ? CallState::kRunning
                                                                      : CallState::kUnobserved,
                                  work.get(), timeout});
  if (future) {
    future->addCallback(
        [log = log_, handle = call.handle, has_result](c10::ivalue::Future& done) {
          constexpr auto kSuccess = static_cast<std::int64_t>(c10d::WorkResult::SUCCESS);
          const auto is_success = [&] {
            return !done.constValue().isInt() || done.constValue().toInt() == kSuccess;
          };
          log->note_end(handle, !done.hasError() && (!has_result || is_success()));
        },
        /*uses_future=*/true);
  } else if (is_polled) {
    std::unique_lock lock(mutex_);
    polled_.push_back({call.handle, work});
    const bool is_due = polled_.size() % 8 == 1;
    lock.unlock();
    // The watcher's thread does not poll during its set-up.
    if (is_due) poll();
  }
}

void CallEnds::poll() {
  std::unique_lock lock(mutex_);
  std::deque<Polled> works = std::exchange(polled_, {});
  lock.unlock();
  if (works.empty()) return;
  std::erase_if(works, [&](const Polled& each) {
    try {
      if (!each.work->isCompleted()) return false;
      log_->note_end(each.call, each.work->exception() == nullptr);
    } catch (const std::exception&) {
      log_->stop_observing(each.call);
    }
    return true;
  });
  for (; works.size() > kMaxPolled; works.pop_front()) log_->stop_observing(works.front().call);
  lock.lock();
  polled_.insert(polled_.begin(), std::make_move_iterator(works.begin()),
                 std::make_move_iterator(works.end()));
}

void CallEnds::drop_works() {
  std::unique_lock lock(mutex_);
  const std::deque<Polled> works = std::exchange(polled_, {});
  lock.unlock();
}

}  // namespace stretto::adapter
