#pragma once

// What differs between the releases of PyTorch that the adapter compiles against.

#include <torch/version.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <typeinfo>
#include <unordered_map>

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

// Before 2.16 a work cannot say that it has no result future, and getFutureResult throws instead.
template <class Work>
bool may_have_future_result(const Work& work) {
  if constexpr (requires { work.hasFutureResult(); }) {
    return work.hasFutureResult();
  } else {
    return true;
  }
}

// PyTorch's second NCCL backend has an exception of its own. It is recognised by name, because its
// header needs CUDA's.
inline bool is_failure_of_backend(const std::exception& error) {
  return dynamic_cast<const c10::DistError*>(&error) != nullptr ||
         std::string_view(typeid(error).name()).find("NCCLException") != std::string_view::npos;
}

// In 2.11 a stream cannot tell whether it is capturing, so there is no result.
template <class Stream>
std::optional<bool> says_it_is_capturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    return std::nullopt;
  }
}

// A release without gather_single never calls the Forwarder's, so null is never returned.
template <class Inner>
c10::intrusive_ptr<c10d::Work> gather_single_on(Inner& inner, at::Tensor& output, at::Tensor& input,
                                                const c10d::GatherOptions& options) {
  if constexpr (requires { inner.gather_single(output, input, options); }) {
    return inner.gather_single(output, input, options);
  } else {
    return nullptr;
  }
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

// There is no Op for a hook that is about the group itself, and not about a call. From 2.15, each
// form of a call has its own name.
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

// A hook's arguments have the barrier's device from 2.16 on.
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

// Passes on to an inner backend the methods that only some releases have. Where the release lacks
// one, it overrides nothing, and is never instantiated.
template <class Inner = c10d::Backend>
class ForwarderBase : public c10d::Backend {
 public:
  using c10d::Backend::Backend;

  // It is null until the inner backend is first needed.
  virtual c10::intrusive_ptr<Inner> inner_if_made() const = 0;

  // NOLINTBEGIN
  bool supportsTimeEstimation() const {
    return inner_if_made() && inner_if_made()->supportsTimeEstimation();
  }
  void startTimeEstimate() { inner().startTimeEstimate(); }
  float endTimeEstimate() { return inner().endTimeEstimate(); }
  bool collectivesTimingEnabled() const {
    return inner_if_made() && inner_if_made()->collectivesTimingEnabled();
  }
  void addEphemeralTimeout(const std::chrono::milliseconds& timeout) {
    extra_timeout_.store(timeout);
    configure([timeout](Inner& inner) { inner.addEphemeralTimeout(timeout); });
  }
  void suspend() { inner().suspend(); }
  void resume() { inner().resume(); }
  std::unordered_map<std::string, uint64_t> getMemoryStats() { return inner().getMemoryStats(); }
#ifdef C10D_BACKEND_HAS_WINDOW
  bool supportsWindow() const { return inner_if_made() && inner_if_made()->supportsWindow(); }
  c10::intrusive_ptr<c10d::Window> new_window(const std::optional<at::Tensor>& tensor) {
    return inner().new_window(tensor);
  }
#endif
  // NOLINTEND

 protected:
  // Makes it if need be.
  virtual Inner& inner() = 0;
  // Runs `change` on the inner backend, now or once that has been made.
  virtual void configure(std::function<void(Inner&)> change) = 0;

  // The last argument of addEphemeralTimeout. Only the inner backend knows when that extension
  // ends, so the watcher goes on adding it to the timeout.
  std::atomic<std::chrono::milliseconds> extra_timeout_{};
};

}  // namespace stretto::adapter
