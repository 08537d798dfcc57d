#pragma once

#include <future>

#include "base/system.h"
#include "sched/backoff.h"

namespace stretto::detail::cuda {

// For a call into CUDA or NCCL that has no deadline. It runs on a thread of its own, which is left
// behind if `go_on` says no, or throws; so `body` must own what it uses.
inline void run_detached(std::function<void()> body, const std::function<bool()>& go_on) {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(body));
  std::future<void> end = task->get_future();
  std::thread thread = start_thread("stretto-aside", [task] { (*task)(); });
  try {
    while (end.wait_for(kTick) != std::future_status::ready) {
      if (!go_on()) return thread.detach();
    }
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
  end.get();
}

}  // namespace stretto::detail::cuda
