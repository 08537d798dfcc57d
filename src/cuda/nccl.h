#pragma once

// The part of NCCL's C interface that is used, declared here so that building needs no NCCL.
// tests/cuda/abi_check.cpp compares it with NCCL's header.

#include <array>
#include <atomic>
#include <mutex>

#include "call/call.h"

namespace stretto::detail::cuda {

using StreamHandle = void*;

struct Nccl {
  using Comm = void*;
  struct Id {
    std::array<char, 128> bytes;
  };
  // NOLINTBEGIN(performance-enum-size)
  enum Type : int {
    kInt8,
    kUInt8,
    kInt32,
    kUInt32,
    kInt64,
    kUInt64,
    kHalf,
    kFloat,
    kDouble,
    kBFloat
  };
  enum Fold : int { kSum, kProduct, kMax, kMin, kAvg };
  // NOLINTEND(performance-enum-size)
  static constexpr int kFactorOnHost = 1;

  const char* (*error_text)(int result);
  int (*unique_id)(Id* id);
  int (*connect)(Comm* comm, int size, Id id, int rank);
  int (*abort)(Comm comm);
  int (*async_error)(Comm comm, int* result);
  int (*begin_group)();
  int (*end_group)();
  int (*make_premul)(Fold* fold, void* factor, Type type, int where, Comm comm);
  int (*drop_premul)(Fold fold, Comm comm);
  int (*all_reduce)(const void* in, void* out, std::size_t count, Type, Fold, Comm, StreamHandle);
  int (*reduce)(const void* in, void* out, std::size_t count, Type, Fold, int root, Comm,
                StreamHandle);
  int (*reduce_scatter)(const void* in, void* out, std::size_t count, Type, Fold, Comm,
                        StreamHandle);
  int (*broadcast)(const void* in, void* out, std::size_t count, Type, int root, Comm,
                   StreamHandle);
  int (*all_gather)(const void* in, void* out, std::size_t count, Type, Comm, StreamHandle);
  int (*send)(const void* in, std::size_t count, Type, int peer, Comm, StreamHandle);
  int (*receive)(void* out, std::size_t count, Type, int peer, Comm, StreamHandle);
};

// The one that PyTorch has loaded, or else the system's. Throws kSystem if there is none.
const Nccl& system_nccl();

// Throws kInvalidArgument for a reduction that NCCL lacks.
void check_nccl_can(const Call& call);

// One of NCCL's communicators. Failures throw kSystem.
class NcclGroup {
 public:
  static Nccl::Id new_id(const Nccl& nccl);
  // Blocks until all ranks have come.
  NcclGroup(const Nccl& nccl, const Nccl::Id& id, int rank, int size);
  ~NcclGroup() { abort(); }
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;

  // Leaves out the call's residual.
  void enqueue(const Call& call, StreamHandle stream);
  void check_health();
  // Ends its kernels, and any call that is blocked in it. It blocks while a graph that uses it
  // lives.
  void abort();

 private:
  void enqueue_reduction(const Call& call, StreamHandle stream);
  void enqueue_move(const Call& call, StreamHandle stream);

  const Nccl& nccl_;
  int rank_;
  int size_;
  Nccl::Comm comm_ = nullptr;
  std::atomic<bool> aborted_ = false;
  std::mutex mutex_;
};

}  // namespace stretto::detail::cuda
