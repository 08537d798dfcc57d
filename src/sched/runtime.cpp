#include "sched/runtime.h"

#include <new>
#include <thread>

#include "base/errors.h"

namespace stretto::detail {
namespace {

StatusPage& make_status_page(ShmEndpoint& endpoint) {
  const Range range = endpoint.arena().allocate(sizeof(StatusPage), sizeof(StatusPage));
  endpoint.self()->header().status_page = range.offset;
  return *new (endpoint.self()->mapping().at(range.offset)) StatusPage;
}

}  // namespace

bool LanguageHooks::single_threaded() { return program_threads() <= 1; }

Runtime::Runtime(std::shared_ptr<ProcessTable> process_table)
    : endpoint_(std::move(process_table)), status_page_(make_status_page(endpoint_)) {}

void Runtime::throw_forked() {
  throw Error(ErrorKind::kAborted,
              "this process is a forked child, and cannot use its parent's groups or work");
}

std::shared_ptr<TaskQueue> Runtime::queue_of(StreamId stream) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<TaskQueue>& queue = queues_[stream];
  if (!queue) queue = std::make_shared<TaskQueue>();
  return queue;
}

void Runtime::count_group(Oversubscription oversubscription, int change) {
  const std::scoped_lock lock(mutex_);
  groups_by_oversubscription_.at(static_cast<std::size_t>(oversubscription)) += change;
  std::size_t worst = groups_by_oversubscription_.size() - 1;
  while (worst > 0 && groups_by_oversubscription_[worst] == 0) --worst;
  oversubscription_.store(static_cast<Oversubscription>(worst));
}

void Runtime::enrol(const std::shared_ptr<Communicator>& group) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(groups_, [](const auto& weak) { return weak.expired(); });
  groups_.push_back(group);
}

void Runtime::expect_end(ExitState end) {
  endpoint_.self()->header().liveness.announce(end, false);
  record_.note_exit_state(end);
  tell_of_end(end, false);
}

void Runtime::on_end(std::function<void(ExitState, bool)> tell) {
  const std::scoped_lock lock(mutex_);
  told_of_end_.push_back(std::move(tell));
}

void Runtime::tell_of_end(ExitState end, bool now) {
  std::unique_lock lock(mutex_);
  const auto listeners = told_of_end_;
  lock.unlock();
  for (const auto& tell : listeners) tell(end, now);
}

void Runtime::leave(ExitState end) {
  if (in_forked_child()) return;
  scheduler_.free_only_on_this_thread();
  expect_end(end);
  // After a crash the peers should hear at once.
  scheduler_.drain(nullptr, end == ExitState::kClean ? kClosingGrace : Duration(0));
  std::vector<std::weak_ptr<Communicator>> groups;
  {
    const std::scoped_lock lock(mutex_);
    groups.swap(groups_);
  }
  endpoint_.self()->header().liveness.announce(end, true);
  for (const auto& weak : groups) {
    if (const auto group = weak.lock()) group->close(Duration(0));
  }
  tell_of_end(end, true);
  const auto deadline = Clock::now() + 3 * kClosingGrace;
  while (!scheduler_.is_quiet() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Runtime::retire(std::vector<Range> ranges, std::function<bool()> unused) {
  {
    const std::scoped_lock lock(mutex_);
    retired_.push_back({std::move(ranges), std::move(unused)});
  }
  release_retired();
}

void Runtime::release_retired() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(retired_, [&](const Retired& retired) {
    if (!retired.unused()) return false;
    for (const Range& range : retired.ranges) endpoint_.arena().release(range);
    return true;
  });
}

void Runtime::set_last_error(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  status_page_.last_error.write({message});
  record_.note_error(message);
}

std::string Runtime::suspected_cycle() {
  const std::scoped_lock lock(mutex_);
  return suspected_cycle_;
}

void Runtime::set_suspected_cycle(const std::string& cycle) {
  const std::scoped_lock lock(mutex_);
  suspected_cycle_ = cycle;
}

}  // namespace stretto::detail
