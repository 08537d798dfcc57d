#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "cuda/device.h"
#include "support/ranks.h"

namespace stretto::test {

// A GPU whose streams are threads. Its kernel is the real one, and its NCCL is a CPU group.
class ThreadDevice final : public detail::cuda::Device {
 public:
  using StreamHandle = detail::cuda::StreamHandle;

  // With `one_queue`, all streams share one thread and run in the order of their issue.
  ThreadDevice(Rank& rank, bool one_queue) : rank(rank), one_queue_(one_queue) {}

  static void enqueue(StreamHandle stream, std::function<void()> work);
  void synchronize(StreamHandle stream);
  // What is put on the stream between these two becomes a graph, which is a function.
  static void begin_capture(StreamHandle stream);
  static std::function<void()> end_capture(StreamHandle stream);

  std::shared_ptr<void> new_stream() override;
  std::uint64_t capture_of(StreamHandle stream) override;
  void synchronize_all() override;
  Event record(StreamHandle stream) override;
  void wait(StreamHandle stream, const Event& event) override;
  bool is_done(const Event& event) override;
  std::optional<Handle> share(std::size_t bytes) override;
  std::shared_ptr<void> open(const Handle& handle) override;
  std::uint64_t* new_status_word() override;
  void launch(const detail::cuda::AllReduceArgs& args, int blocks, StreamHandle stream) override;
  void with_nccl(const std::function<void(const detail::cuda::Nccl&)>& use) override;

  Rank& rank;
  bool has_peer_access = true;
  std::function<void()> before_connecting = [] {};
  std::atomic<int> launches = 0;

 private:
  class Queue;
  struct Stream;

  bool one_queue_;
  std::mutex mutex_;
  std::deque<std::uint64_t> words_;
  std::vector<std::shared_ptr<Queue>> queues_;
};

}  // namespace stretto::test
