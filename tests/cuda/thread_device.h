#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/device.h"

namespace stretto::test {

// A GPU whose streams are threads, and whose kernel is the real one. Its memory is the host's.
class ThreadDevice final : public detail::cuda::Device {
 public:
  using StreamHandle = detail::cuda::StreamHandle;
  using Clock = std::chrono::steady_clock;
  // When its stream has reached it, or the epoch until then.
  using Event = std::shared_ptr<std::atomic<Clock::time_point>>;

  // With `one_queue`, all streams share one thread and run in the order of their issue, as under
  // CUDA_DEVICE_MAX_CONNECTIONS=1.
  explicit ThreadDevice(bool one_queue = false) : one_queue_(one_queue) {}

  // No work on the stream starts sooner than `lag` after its issue. It lives as long as the device.
  StreamHandle new_stream(Clock::duration lag = {});
  static void enqueue(StreamHandle stream, std::function<void()> work);
  static Event record(StreamHandle stream);
  static void wait(StreamHandle stream, const Event& event);
  static bool is_done(const Event& event) { return event->load() != Clock::time_point(); }
  static void synchronize(const Event& event);
  // What is put on the stream between these two becomes a graph, which is a function.
  static void begin_capture(StreamHandle stream);
  static std::function<void()> end_capture(StreamHandle stream);

  std::uint64_t capture_of(StreamHandle stream) override;
  Handle share(std::size_t bytes) override;
  std::shared_ptr<void> open(const Handle& handle) override;
  std::uint64_t* new_status_word() override;
  void launch(const detail::cuda::AllReduceArgs& args, int blocks, StreamHandle stream) override;

  bool has_peer_access = true;
  std::atomic<int> launches = 0;

 private:
  class Queue;
  struct Stream;

  bool one_queue_;
  std::mutex mutex_;
  std::deque<std::uint64_t> words_;
  std::vector<std::shared_ptr<Stream>> streams_;
};

}  // namespace stretto::test
