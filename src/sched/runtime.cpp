#include "sched/runtime.h"

#include <thread>

#include "base/errors.h"
#include "base/stopwatch.h"
#include "base/wire.h"

namespace stretto::detail {
namespace {

thread_local int signal_handler_depth = 0;

}  // namespace

Runtime::Runtime(std::shared_ptr<ProcessTable> process_table)
    : endpoint_(std::move(process_table)) {
  status_.set_answerer(Topic::kReport, [this](std::string_view) {
    ProcessReport report = status_.report();
    report.stacks = hooks().describe_stacks();
    return wire::encode(report);
  });
}

// The answers use members that are about to be destroyed.
Runtime::~Runtime() { endpoint_.set_answerer(nullptr); }

void Runtime::check_interrupt() {
  struct InHandler {
    InHandler() { ++signal_handler_depth; }
    ~InHandler() { --signal_handler_depth; }
  } const scope;
  hooks().check_interrupt();
}

bool Runtime::in_signal_handler() { return signal_handler_depth > 0; }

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

KnownCrossovers Runtime::crossovers() {
  const std::scoped_lock lock(mutex_);
  return crossovers_;
}

void Runtime::keep_crossovers(std::size_t group_size, const Crossovers& measured) {
  const std::scoped_lock lock(mutex_);
  crossovers_.of_group(group_size) = measured;
}

void Runtime::add_exit_hook(const std::shared_ptr<ExitHook>& hook) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(exit_hooks_, [](const auto& weak) { return weak.expired(); });
  exit_hooks_.push_back(hook);
}

void Runtime::run_exit_hooks(ExitStage stage, ExitState state) {
  for (const auto& hook : running_exit_hooks_) hook->on_exit(stage, state);
}

void Runtime::begin_exit(ExitState state) {
  if (in_forked_child() || exiting_.exchange(true)) return;
  scheduler_.free_only_on_this_thread();
  Liveness& liveness = endpoint_.self()->header().liveness;
  liveness.announce(state, false);
  record().note_exit_state(after_vanishing(state));
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& weak : exit_hooks_) {
      if (auto hook = weak.lock()) running_exit_hooks_.push_back(std::move(hook));
    }
  }
  // After an error the peers should hear at once.
  if (state != ExitState::kError) {
    run_exit_hooks(ExitStage::kDrain, state);
    scheduler_.drain(nullptr, kClosingGrace);
  }
  liveness.announce(state, true);
  run_exit_hooks(ExitStage::kAnnounce, state);
  run_exit_hooks(ExitStage::kClose, state);
  for (Stopwatch waited; !scheduler_.is_quiet() && waited.elapsed() < 3 * kClosingGrace;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Runtime::finish_exit(ExitState state) {
  if (in_forked_child()) return;
  begin_exit(state);
  endpoint_.self()->header().liveness.announce(state, true);
  record().note_exit_state(state);
  run_exit_hooks(ExitStage::kDisconnect, state);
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

}  // namespace stretto::detail
