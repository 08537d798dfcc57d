#include "runtime/host_work.h"

#include "base/errors.h"
#include "runtime/runtime.h"

namespace stretto::detail {
namespace {

struct Shared {
  std::function<void()> work;
  std::optional<Error> error;
  std::atomic<bool> returned = false;
};

// Carries what the work has captured to a thread of the program's, to be let go of there.
class HostJob final : public Job {
 public:
  explicit HostJob(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}
  ~HostJob() override {
    if (shared_->returned.load()) shared_->work = nullptr;
  }
  HostJob(const HostJob&) = delete;
  HostJob& operator=(const HostJob&) = delete;

  const Call* next() override { return nullptr; }

 private:
  std::shared_ptr<Shared> shared_;
};

class HostWork final : public Operation {
 public:
  HostWork(Engine& engine, std::shared_ptr<Shared> shared)
      : engine_(engine), shared_(std::move(shared)) {}

  Progress advance() override {
    if (!std::exchange(started_, true)) {
      engine_.pool().submit([&engine = engine_, shared = shared_] {
        set_current_stream(nullptr);
        try {
          shared->work();
        } catch (...) {
          shared->error = as_error(std::current_exception());
        }
        shared->returned.store(true);
        engine.kick();
      });
    }
    if (!shared_->returned.load()) return Progress::kBlocked;
    if (shared_->error) throw Error(*shared_->error);
    return Progress::kDone;
  }

  Stall stall() override { return {.computing = true}; }

 private:
  Engine& engine_;
  std::shared_ptr<Shared> shared_;
  bool started_ = false;
};

class EventWait final : public Operation {
 public:
  explicit EventWait(std::shared_ptr<Task> event) : event_(std::move(event)) {
    if (event_) Engine::add_interest(*event_, 1);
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

std::shared_ptr<Task> submit(Runtime& runtime, StreamId stream, std::unique_ptr<Job> job,
                             std::unique_ptr<Operation> operation) {
  runtime.check_not_forked();
  if (stream == nullptr) reject("host work and events need a named stream");
  return runtime.engine().submit({.lane = runtime.lane_of(stream),
                                  .stream = stream,
                                  .job = std::move(job),
                                  .operation = std::move(operation)});
}

}  // namespace

std::shared_ptr<Task> run_on_host(Runtime& runtime, StreamId stream, std::function<void()> work) {
  const auto shared = std::make_shared<Shared>();
  shared->work = std::move(work);
  return submit(runtime, stream, std::make_unique<HostJob>(shared),
                std::make_unique<HostWork>(runtime.engine(), shared));
}

std::shared_ptr<Task> record_event(Runtime& runtime, StreamId stream) {
  return await_event(runtime, stream, nullptr);
}

std::shared_ptr<Task> await_event(Runtime& runtime, StreamId stream, std::shared_ptr<Task> event) {
  return submit(runtime, stream, nullptr, std::make_unique<EventWait>(std::move(event)));
}

}  // namespace stretto::detail
