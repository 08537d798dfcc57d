#pragma once

#include <atomic>
#include <thread>

namespace stretto::detail {

class Runtime;

// The one thread that advances tasks while no caller does, and that every tick inspects them and
// looks for deadlocks.
class ProgressThread {
 public:
  explicit ProgressThread(Runtime& runtime);
  ~ProgressThread();

 private:
  void run();

  Runtime& runtime_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace stretto::detail
