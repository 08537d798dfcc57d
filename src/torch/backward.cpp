#include "torch/backward.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>

#include <memory>
#include <mutex>
#include <utility>

#include "torch/per_process.h"

namespace stretto::adapter {
namespace {

// The engine keeps a callback, and so its wait, until the backward returns.
struct BegunWaits {
  std::mutex mutex;
  std::vector<std::pair<pthread_t, std::weak_ptr<const WaitAtEndOfBackward>>> waits;
};

void begin_wait(const std::shared_ptr<const WaitAtEndOfBackward>& wait) {
  wait->on_begin();
  if (!wait->is_unfinished()) return;
  auto& begun = per_process<BegunWaits>();
  const std::scoped_lock lock(begun.mutex);
  std::erase_if(begun.waits, [](const auto& entry) { return entry.second.expired(); });
  begun.waits.emplace_back(pthread_self(), wait);
}

}  // namespace

int current_backward() { return torch::autograd::get_current_graph_task_id(); }

bool is_where_ddp_reduces() {
  const auto node = torch::autograd::get_current_node();
  return node ? node->name() == "torch::autograd::AccumulateGrad" : current_backward() >= 0;
}

void expect_wait_at_end_of_backward(WaitAtEndOfBackward wait) {
  const auto kept = std::make_shared<const WaitAtEndOfBackward>(std::move(wait));
  // A call that is in no node comes from one of the final callbacks, and may be awaited right
  // there.
  const bool is_at_end = !torch::autograd::get_current_node();
  if (is_at_end) begin_wait(kept);
  torch::autograd::Engine::get_default_engine().queue_callback([kept, is_at_end] {
    if (!is_at_end) begin_wait(kept);
  });
}

std::vector<pthread_t> threads_at_end_of_backward(detail::WaitingThreads::Calls calls) {
  std::unique_lock lock(per_process<BegunWaits>().mutex);
  const auto waits = per_process<BegunWaits>().waits;
  lock.unlock();
  std::vector<pthread_t> threads;
  for (const auto& [thread, weak] : waits) {
    const auto wait = weak.lock();
    if (wait && wait->calls == calls && wait->is_unfinished()) threads.push_back(thread);
  }
  return threads;
}

}  // namespace stretto::adapter
