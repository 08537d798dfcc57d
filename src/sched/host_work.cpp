#include "sched/host_work.h"

#include "base/errors.h"
#include "sched/runtime.h"

namespace stretto::detail {
namespace {

struct Shared {
  std::function<void()> work;
  std::optional<Error> error;
  std::atomic<bool> returned = false;
};

// Owns what the work has captured, so that a thread of the program's destroys it.
class HostWorkOwner final : public CallSequence {
 public:
  explicit HostWorkOwner(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}
  ~HostWorkOwner() override {
    if (shared_->returned.load()) shared_->work = nullptr;
  }
  HostWorkOwner(const HostWorkOwner&) = delete;
  HostWorkOwner& operator=(const HostWorkOwner&) = delete;

  const Call* next() override { return nullptr; }

 private:
  std::shared_ptr<Shared> shared_;
};

class HostWork final : public StateMachine {
 public:
  HostWork(Scheduler& scheduler, std::shared_ptr<Shared> shared)
      : scheduler_(scheduler), shared_(std::move(shared)) {}

  Progress advance() override {
    if (!std::exchange(started_, true)) {
      scheduler_.pool().submit([&scheduler = scheduler_, shared = shared_] {
        set_current_stream(nullptr);
        try {
          shared->work();
        } catch (...) {
          shared->error = as_error(std::current_exception());
        }
        shared->returned.store(true);
        scheduler.kick();
      });
    }
    if (!shared_->returned.load()) return Progress::kBlocked;
    if (shared_->error) throw Error(*shared_->error);
    return Progress::kDone;
  }

  BlockedOn blocked_on() override { return {.computing = true}; }

 private:
  Scheduler& scheduler_;
  std::shared_ptr<Shared> shared_;
  bool started_ = false;
};

class EventWait final : public StateMachine {
 public:
  explicit EventWait(std::shared_ptr<Task> event) : event_(std::move(event)) {
    if (event_) Scheduler::add_interest(*event_, 1);
  }

  Progress advance() override {
    if (!event_) return Progress::kDone;
    if (!event_->done()) return Progress::kBlocked;
    if (const auto& error = event_->error()) throw Error(*error);
    return Progress::kDone;
  }

 private:
  std::shared_ptr<Task> event_;
};

std::shared_ptr<Task> submit(Runtime& runtime, StreamId stream,
                             std::unique_ptr<CallSequence> call_sequence,
                             std::unique_ptr<StateMachine> state_machine) {
  runtime.check_not_forked();
  if (stream == nullptr) reject("host work and events need a named stream");
  return runtime.scheduler().submit({.queue = runtime.queue_of(stream),
                                     .stream = stream,
                                     .call_sequence = std::move(call_sequence),
                                     .state_machine = std::move(state_machine)});
}

}  // namespace

std::shared_ptr<Task> run_on_host(Runtime& runtime, StreamId stream, std::function<void()> work) {
  const auto shared = std::make_shared<Shared>();
  shared->work = std::move(work);
  return submit(runtime, stream, std::make_unique<HostWorkOwner>(shared),
                std::make_unique<HostWork>(runtime.scheduler(), shared));
}

std::shared_ptr<Task> record_event(Runtime& runtime, StreamId stream) {
  return await_event(runtime, stream, nullptr);
}

std::shared_ptr<Task> await_event(Runtime& runtime, StreamId stream, std::shared_ptr<Task> event) {
  return submit(runtime, stream, nullptr, std::make_unique<EventWait>(std::move(event)));
}

}  // namespace stretto::detail
