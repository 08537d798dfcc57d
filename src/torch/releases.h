#pragma once

// What differs between the releases of PyTorch that the adapter compiles against.

#include <torch/version.h>

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace stretto::adapter {

// PyTorch 2.11 has no types of their own for the two coalesced calls below, and reports COALESCED.
template <class OpType = c10d::OpType>
constexpr OpType coalesced_all_gather_type() {
  if constexpr (requires { OpType::ALLGATHER_INTO_TENSOR_COALESCED; }) {
    return OpType::ALLGATHER_INTO_TENSOR_COALESCED;
  } else {
    return OpType::COALESCED;
  }
}

template <class OpType = c10d::OpType>
constexpr OpType coalesced_reduce_scatter_type() {
  if constexpr (requires { OpType::REDUCE_SCATTER_TENSOR_COALESCED; }) {
    return OpType::REDUCE_SCATTER_TENSOR_COALESCED;
  } else {
    return OpType::COALESCED;
  }
}

// The flight recorder learns that a call has finished from the backend's completion hooks in 2.15,
// and from Work::getFutureResult after that.
class BackendOfRelease : public c10d::Backend {
 public:
  using c10d::Backend::Backend;

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 15
  bool supportsCompletionHooks() const override { return true; }
  void registerCompletionHook(int64_t id, c10d::CompletionHook hook) override {
    const std::scoped_lock lock(hooks_mutex_);
    hooks_[id] = std::move(hook);
  }
  void unregisterCompletionHook(int64_t id) override {
    const std::scoped_lock lock(hooks_mutex_);
    hooks_.erase(id);
  }

 protected:
  // What to call when the work with this key has succeeded. It is empty if nobody wants to know.
  std::function<void()> completion_report(std::uint64_t key) {
    const std::scoped_lock lock(hooks_mutex_);
    if (hooks_.empty()) return nullptr;
    return [hooks = hooks_, key] {
      for (const auto& [id, hook] : hooks) hook({.completionKey = key, .duration_ms = {}});
    };
  }

 private:
  std::mutex hooks_mutex_;
  std::map<int64_t, c10d::CompletionHook> hooks_;
#else

 protected:
  static std::function<void()> completion_report(std::uint64_t /*key*/) { return nullptr; }
#endif
};

}  // namespace stretto::adapter
