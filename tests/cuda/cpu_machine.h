#pragma once

// Runs the kernel's own source with a CPU thread for each of the GPU's. Nothing here orders two
// ranks, so ThreadSanitizer sees only what the kernel's own flags do.

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <random>
#include <thread>

#include "cuda/all_reduce_body.h"

namespace stretto::test {

class CpuBlock {
 public:
  explicit CpuBlock(int threads) { pthread_barrier_init(&barrier_, nullptr, threads); }
  ~CpuBlock() { pthread_barrier_destroy(&barrier_); }
  CpuBlock(const CpuBlock&) = delete;
  CpuBlock& operator=(const CpuBlock&) = delete;

  // A vote is never taken back: after one, the kernel only leaves.
  bool sync_any(bool vote) {
    if (vote) voted_.store(true, std::memory_order_relaxed);
    pthread_barrier_wait(&barrier_);
    const bool any = voted_.load(std::memory_order_relaxed);
    pthread_barrier_wait(&barrier_);
    return any;
  }

 private:
  pthread_barrier_t barrier_{};
  std::atomic<bool> voted_ = false;
};

struct CpuMachine {
  std::uint32_t thread() const { return own_thread; }
  std::uint32_t threads() const { return thread_count; }
  std::uint32_t block() const { return own_block; }
  std::uint32_t blocks() const { return block_count; }

  bool sync_any(bool vote) {
    const bool any = shared.sync_any(vote);
    if (delays() % 24 == 0) std::this_thread::sleep_for(std::chrono::microseconds(delays() % 400));
    return any;
  }

  static void store_release(std::uint64_t& word, std::uint64_t value) {
    std::atomic_ref(word).store(value, std::memory_order_release);
  }
  static void store_relaxed(std::uint64_t& word, std::uint64_t value) {
    std::atomic_ref(word).store(value, std::memory_order_relaxed);
  }
  static std::uint64_t load_acquire(std::uint64_t& word) {
    return std::atomic_ref(word).load(std::memory_order_acquire);
  }
  static std::uint64_t load_relaxed(std::uint64_t& word) {
    return std::atomic_ref(word).load(std::memory_order_relaxed);
  }
  static void pause() { std::this_thread::sleep_for(std::chrono::microseconds(20)); }
  static std::uint64_t nanoseconds() {
    return std::chrono::steady_clock::now().time_since_epoch().count();
  }

  CpuBlock& shared;
  std::uint32_t own_thread;
  std::uint32_t thread_count;
  std::uint32_t own_block;
  std::uint32_t block_count;
  std::minstd_rand delays;
};

// Returns when the kernel has ended.
inline void launch_on_threads(const detail::cuda::AllReduceArgs& args, std::uint32_t blocks) {
  const auto threads = static_cast<std::uint32_t>(args.size) + 1;
  std::deque<CpuBlock> shared;
  std::deque<std::jthread> running;
  for (std::uint32_t block = 0; block < blocks; ++block) {
    shared.emplace_back(threads);
    for (std::uint32_t thread = 0; thread < threads; ++thread) {
      const std::minstd_rand delays(((args.count * 16 + block) * 16 + thread) * 8 + args.rank);
      running.emplace_back([&args, machine = CpuMachine{shared.back(), thread, threads, block,
                                                        blocks, delays}]() mutable {
        detail::cuda::all_reduce_body(machine, args);
      });
    }
  }
}

}  // namespace stretto::test
