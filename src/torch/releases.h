#pragma once

// What differs between the releases of PyTorch that the adapter compiles against.

#include <torch/version.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "call/call.h"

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

// Null if the work says that it has none. Before 2.16 it cannot, and throws instead.
template <class Work>
c10::intrusive_ptr<c10::ivalue::Future> future_result_of(Work& work) {
  if constexpr (requires { work.hasFutureResult(); }) {
    if (!work.hasFutureResult()) return nullptr;
  }
  return work.getFutureResult();
}

// Zero if this release does not tell. It may also throw.
template <class Work>
std::chrono::milliseconds timeout_of(const Work& work) {
  if constexpr (requires { work.getTimeout(); }) {
    return work.getTimeout();
  } else {
    return {};
  }
}

// Groups have hooks from 2.14.
#ifdef C10D_BACKEND_HAS_HOOKS

// There is none for a hook on the life of a group. From 2.15, each form of a call has its own name.
constexpr std::optional<detail::Op> op_of(c10d::HookOpName name) {
  using enum c10d::HookOpName;
  using detail::Op;
  // clang-format off
  switch (name) {
    case SEND: return Op::kSend;
    case RECV: return Op::kRecv;
    case BROADCAST: return Op::kBroadcast;
    case ALLREDUCE: return Op::kAllReduce;
    case REDUCE: return Op::kReduce;
    case ALLGATHER: return Op::kAllGather;
    case REDUCE_SCATTER: return Op::kReduceScatter;
    case ALLTOALL: return Op::kAllToAll;
    case BARRIER: return Op::kBarrier;
    case SCATTER: return Op::kScatter;
    case GATHER: return Op::kGather;
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 15
    case ALLREDUCE_COALESCED: return Op::kAllReduce;
    case ALLGATHER_BASE:
    case ALLGATHER_COALESCED:
    case ALLGATHER_INTO_TENSOR_COALESCED: return Op::kAllGather;
    case REDUCE_SCATTER_BASE:
    case REDUCE_SCATTER_TENSOR_COALESCED: return Op::kReduceScatter;
    case ALLTOALL_BASE: return Op::kAllToAll;
#endif
    default: return std::nullopt;
  }
  // clang-format on
}

// The hook tells it from 2.16.
template <class Arguments>
std::optional<c10::DeviceType> device_of_barrier(const Arguments& arguments) {
  if constexpr (requires { arguments.device; }) {
    if (arguments.device) return arguments.device->type();
  }
  return std::nullopt;
}

#endif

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
