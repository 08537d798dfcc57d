#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace stretto::detail {

// Runs callbacks and host work, which may block, and may wait for each other.
class Pool {
 public:
  ~Pool();

  // `work` must not throw.
  void submit(std::function<void()> work);

  // Call it every tick: adds a thread if work has been left waiting since the last one.
  void grow_if_stuck();

  // The work that is running or queued.
  std::size_t jobs();
  bool idle() { return jobs() == 0; }

  // Whether the calling thread is one of a pool's.
  static bool inside();

 private:
  void add_thread();
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::vector<std::thread> threads_;
  std::size_t busy_ = 0;
  std::uint64_t started_ = 0;
  std::uint64_t due_by_next_tick_ = 0;
  bool stopping_ = false;
};

}  // namespace stretto::detail
