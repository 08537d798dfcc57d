#include "cuda/thread_device.h"

#include "base/system.h"
#include "comm/group_access.h"
#include "cuda/cpu_machine.h"
#include "sched/runtime.h"

namespace stretto::test {
namespace {

using detail::cuda::Nccl;
using OnStream = detail::cuda::StreamHandle;

thread_local ThreadDevice* current_device = nullptr;
// What is between ncclGroupStart and ncclGroupEnd starts together.
using Start = std::function<Work(Group&)>;
thread_local std::optional<std::vector<Start>> grouped;
thread_local std::pair<Nccl::Comm, OnStream> grouped_on;
thread_local double premul_factor = 1;

int start_all(Nccl::Comm comm, OnStream stream, std::vector<Start> starts) {
  if (grouped) {
    grouped->insert(grouped->end(), starts.begin(), starts.end());
    grouped_on = {comm, stream};
    return 0;
  }
  ThreadDevice::enqueue(
      stream, [group = *static_cast<std::shared_ptr<Group>*>(comm), starts = std::move(starts)] {
        std::vector<Work> works;
        try {
          for (const Start& start : starts) works.push_back(start(*group));
        } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an aborted kernel just ends.
        }
        for (const Work& work : works) {
          try {
            work.wait();
          } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
          }
        }
      });
  return 0;
}

DType dtype_for(Nccl::Type type) {
  using enum DType;
  return std::array{kInt8,   kUInt8,   kInt32,   kUInt32,  kInt64,
                    kUInt64, kFloat16, kFloat32, kFloat64, kBFloat16}
      .at(type);
}

Reduction reduction_for(Nccl::Fold fold) {
  using enum ReduceOp;
  return {std::array{kSum, kProduct, kMax, kMin, kAvg, kPremulSum}.at(fold), premul_factor};
}

constexpr Nccl kThreadNccl = {
    .error_text = [](int) { return "an error"; },
    .unique_id =
        [](Nccl::Id* id) {
          return std::to_string(detail::random_id()).copy(id->bytes.data(), 32) > 0 ? 0 : 1;
        },
    .connect =
        [](Nccl::Comm* comm, int size, Nccl::Id id, int rank) {
          current_device->before_connecting();
          *comm = new std::shared_ptr<Group>(
              std::make_shared<Group>(current_device->rank.join(id.bytes.data(), rank, size)));
          return 0;
        },
    // Unlike Stretto's, NCCL's abort is local.
    .abort =
        [](Nccl::Comm comm) {
          const std::unique_ptr<std::shared_ptr<Group>> group(
              static_cast<std::shared_ptr<Group>*>(comm));
          detail::GroupAccess::communicator(**group).close({});
          return 0;
        },
    .async_error = [](Nccl::Comm, int* result) { return *result = 0; },
    .begin_group = [] { return static_cast<int>(grouped.emplace().size()); },
    .end_group =
        [] {
          const auto starts = std::exchange(grouped, std::nullopt).value_or(std::vector<Start>());
          return starts.empty() ? 0 : start_all(grouped_on.first, grouped_on.second, starts);
        },
    .make_premul =
        [](Nccl::Fold* fold, void* factor, Nccl::Type type, int, Nccl::Comm) {
          *fold = static_cast<Nccl::Fold>(Nccl::kAvg + 1);
          premul_factor = *static_cast<float*>(factor);
          return type == Nccl::kFloat ? 0 : 1;
        },
    .drop_premul = [](Nccl::Fold, Nccl::Comm) { return 0; },
    .all_reduce =
        [](const void* in, void* out, std::size_t n, Nccl::Type type, Nccl::Fold fold,
           Nccl::Comm comm, OnStream stream) {
          return start_all(comm, stream, {[=, op = reduction_for(fold)](Group& g) {
                             return g.all_reduce({in, n, dtype_for(type)},
                                                 {out, n, dtype_for(type)}, op, async());
                           }});
        },
    .reduce =
        [](const void* in, void* out, std::size_t n, Nccl::Type type, Nccl::Fold fold, int root,
           Nccl::Comm comm, OnStream stream) {
          return start_all(comm, stream, {[=, op = reduction_for(fold)](Group& g) {
                             return g.reduce({in, n, dtype_for(type)}, {out, n, dtype_for(type)},
                                             root, op, async());
                           }});
        },
    .reduce_scatter =
        [](const void* in, void* out, std::size_t n, Nccl::Type type, Nccl::Fold fold,
           Nccl::Comm comm, OnStream stream) {
          return start_all(comm, stream, {[=, op = reduction_for(fold)](Group& g) {
                             return g.reduce_scatter({in, n * g.size(), dtype_for(type)},
                                                     {out, n, dtype_for(type)}, op, async());
                           }});
        },
    .broadcast =
        [](const void*, void* out, std::size_t n, Nccl::Type type, int root, Nccl::Comm comm,
           OnStream stream) {
          return start_all(comm, stream, {[=](Group& g) {
                             return g.broadcast({out, n, dtype_for(type)}, root, async());
                           }});
        },
    .all_gather =
        [](const void* in, void* out, std::size_t n, Nccl::Type type, Nccl::Comm comm,
           OnStream stream) {
          return start_all(comm, stream, {[=](Group& g) {
                             return g.all_gather({in, n, dtype_for(type)},
                                                 {out, n * g.size(), dtype_for(type)}, async());
                           }});
        },
    .send =
        [](const void* in, std::size_t n, Nccl::Type type, int peer, Nccl::Comm comm,
           OnStream stream) {
          return start_all(comm, stream, {[=](Group& g) {
                             return g.send({in, n, dtype_for(type)}, peer, 0, async());
                           }});
        },
    .receive =
        [](void* out, std::size_t n, Nccl::Type type, int peer, Nccl::Comm comm, OnStream stream) {
          return start_all(comm, stream, {[=](Group& g) {
                             return g.recv({out, n, dtype_for(type)}, peer, 0, async());
                           }});
        }};

using Flag = std::atomic<bool>;

void await_flag(const Flag& flag) {
  while (!flag.load()) std::this_thread::sleep_for(50us);
}

}  // namespace

// It finishes its work before it goes.
class ThreadDevice::Queue {
 public:
  ~Queue() {
    push(nullptr);
    thread_.join();
  }

  void push(std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    works_.push_back(std::move(work));
    changed_.notify_one();
  }

 private:
  std::function<void()> pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !works_.empty(); });
    auto work = std::move(works_.front());
    works_.pop_front();
    return work;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> works_;
  std::thread thread_{[this] {
    while (const auto work = pop()) work();
  }};
};

struct ThreadDevice::Stream {
  Queue* queue;
  std::optional<std::vector<std::function<void()>>> graph = {};
};

std::shared_ptr<void> ThreadDevice::new_stream() {
  const std::scoped_lock lock(mutex_);
  if (!one_queue_ || queues_.empty()) queues_.push_back(std::make_shared<Queue>());
  return std::make_shared<Stream>(Stream{queues_.back().get()});
}

void ThreadDevice::enqueue(StreamHandle stream, std::function<void()> work) {
  auto& [queue, graph] = *static_cast<Stream*>(stream);
  graph ? graph->push_back(std::move(work)) : queue->push(std::move(work));
}

void ThreadDevice::synchronize(StreamHandle stream) {
  await_flag(*static_cast<Flag*>(record(stream).get()));
}

void ThreadDevice::begin_capture(StreamHandle stream) {
  static_cast<Stream*>(stream)->graph.emplace();
}

std::function<void()> ThreadDevice::end_capture(StreamHandle stream) {
  return [works = std::exchange(static_cast<Stream*>(stream)->graph, {})
                      .value_or(std::vector<std::function<void()>>())] {
    for (const auto& work : works) work();
  };
}

std::uint64_t ThreadDevice::capture_of(StreamHandle stream) {
  return static_cast<Stream*>(stream)->graph ? 1 : 0;
}

void ThreadDevice::synchronize_all() {
  const std::scoped_lock lock(mutex_);
  for (const auto& queue : queues_) {
    Stream stream = {queue.get()};
    synchronize(&stream);
  }
}

ThreadDevice::Event ThreadDevice::record(StreamHandle stream) {
  auto flag = std::make_shared<Flag>(false);
  enqueue(stream, [flag] { flag->store(true); });
  return flag;
}

void ThreadDevice::wait(StreamHandle stream, const Event& event) {
  enqueue(stream, [event] { await_flag(*static_cast<Flag*>(event.get())); });
}

bool ThreadDevice::is_done(const Event& event) { return static_cast<Flag*>(event.get())->load(); }

std::optional<ThreadDevice::Handle> ThreadDevice::share(std::size_t bytes) {
  return Handle{.address = rank.runtime.endpoint().self()->mapping().at(
                    rank.runtime.endpoint().arena().allocate(bytes, bytes).offset)};
}

std::shared_ptr<void> ThreadDevice::open(const Handle& handle) {
  return {has_peer_access ? handle.address : nullptr, [](void*) {}};
}

std::uint64_t* ThreadDevice::new_status_word() { return &words_.emplace_back(); }

void ThreadDevice::launch(const detail::cuda::AllReduceArgs& args, int blocks,
                          StreamHandle stream) {
  ++launches;
  enqueue(stream, [=] { launch_on_threads(args, blocks); });
}

void ThreadDevice::with_nccl(const std::function<void(const Nccl&)>& use) {
  current_device = this;
  use(kThreadNccl);
}

}  // namespace stretto::test
