#include "cuda/thread_device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "cuda/cpu_machine.h"
#include "stretto/error.h"

namespace stretto::test {
namespace {

// What a Handle's opaque bytes hold.
struct SharedFile {
  int descriptor;
  std::size_t bytes;
};

void* map_file(int descriptor, std::size_t bytes) {
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) throw Error(ErrorKind::kSystem, "the test's device cannot map memory");
  return memory;
}

}  // namespace

// It finishes its work before it goes.
class ThreadDevice::Queue {
 public:
  Queue() = default;
  ~Queue() {
    push(nullptr, {});
    thread_.join();
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  void push(std::function<void()> work, Clock::time_point earliest) {
    const std::scoped_lock lock(mutex_);
    works_.emplace_back(std::move(work), earliest);
    changed_.notify_one();
  }

 private:
  std::function<void()> pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !works_.empty(); });
    auto [work, earliest] = std::move(works_.front());
    works_.pop_front();
    lock.unlock();
    std::this_thread::sleep_until(earliest);
    return work;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<std::function<void()>, Clock::time_point>> works_;
  std::thread thread_{[this] {
    while (const auto work = pop()) work();
  }};
};

struct ThreadDevice::Stream {
  std::shared_ptr<Queue> queue;
  Clock::duration lag;
  std::optional<std::vector<std::function<void()>>> graph = {};
};

ThreadDevice::StreamHandle ThreadDevice::new_stream(Clock::duration lag) {
  const std::scoped_lock lock(mutex_);
  auto queue = one_queue_ && !streams_.empty() ? streams_[0]->queue : std::make_shared<Queue>();
  return streams_.emplace_back(std::make_shared<Stream>(Stream{std::move(queue), lag})).get();
}

void ThreadDevice::enqueue(StreamHandle stream, std::function<void()> work) {
  auto& [queue, lag, graph] = *static_cast<Stream*>(stream);
  if (graph) return graph->push_back(std::move(work));
  queue->push(std::move(work), Clock::now() + lag);
}

ThreadDevice::Event ThreadDevice::record(StreamHandle stream) {
  auto event = std::make_shared<Event::element_type>();
  enqueue(stream, [event] { event->store(Clock::now()); });
  return event;
}

void ThreadDevice::wait(StreamHandle stream, const Event& event) {
  enqueue(stream, [event] { synchronize(event); });
}

void ThreadDevice::synchronize(const Event& event) {
  while (!is_done(event)) std::this_thread::sleep_for(std::chrono::microseconds(200));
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

ThreadDevice::Handle ThreadDevice::share(std::size_t bytes) {
  const SharedFile file = {memfd_create("device", MFD_CLOEXEC), bytes};
  if (ftruncate(file.descriptor, static_cast<off_t>(bytes)) != 0)
    throw Error(ErrorKind::kSystem, "the test's device cannot allocate memory");
  Handle handle = {.process = static_cast<std::uint64_t>(getpid()),
                   .address = map_file(file.descriptor, bytes)};
  std::memcpy(handle.opaque.data(), &file, sizeof file);
  return handle;
}

std::shared_ptr<void> ThreadDevice::open(const Handle& handle) {
  if (!has_peer_access) throw Error(ErrorKind::kSystem, "the device has no peer access");
  if (std::cmp_equal(handle.process, getpid())) return {handle.address, [](void*) {}};
  SharedFile file{};
  std::memcpy(&file, handle.opaque.data(), sizeof file);
  const std::string path =
      "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(file.descriptor);
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  void* const memory = map_file(descriptor, file.bytes);
  close(descriptor);
  return {memory, [bytes = file.bytes](void* self) { munmap(self, bytes); }};
}

std::uint64_t* ThreadDevice::new_status_word() {
  const std::scoped_lock lock(mutex_);
  return &words_.emplace_back();
}

void ThreadDevice::launch(const detail::cuda::AllReduceArgs& args, int blocks,
                          StreamHandle stream) {
  ++launches;
  enqueue(stream, [=] { launch_on_threads(args, blocks); });
}

}  // namespace stretto::test
