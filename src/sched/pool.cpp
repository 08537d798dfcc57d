#include "sched/pool.h"

#include "base/system.h"
#include "stretto/error.h"

namespace stretto::detail {
namespace {

// Up to this many threads start without delay. A burst of short callbacks needs no more.
constexpr std::size_t kEagerThreads = 4;

thread_local bool is_pool_thread = false;

}  // namespace

Pool::~Pool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Pool::submit(std::function<void()> work) {
  {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(work));
    if (busy_ + queue_.size() > threads_.size() && threads_.size() < kEagerThreads) add_thread();
  }
  changed_.notify_one();
}

void Pool::grow_if_stuck() {
  const std::scoped_lock lock(mutex_);
  if (started_ < due_by_next_tick_ && busy_ == threads_.size()) add_thread();
  due_by_next_tick_ = queue_.empty() ? 0 : started_ + 1;
}

std::size_t Pool::jobs() {
  const std::scoped_lock lock(mutex_);
  return busy_ + queue_.size();
}

bool Pool::inside() { return is_pool_thread; }

void Pool::add_thread() {
  try {
    threads_.push_back(start_thread("stretto-pool", [this] { serve(); }));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next tick tries again.
  }
}

void Pool::serve() {
  is_pool_thread = true;
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    ++busy_;
    ++started_;
    lock.unlock();
    work();
    work = nullptr;
    lock.lock();
    --busy_;
  }
}

}  // namespace stretto::detail
