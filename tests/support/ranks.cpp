#include "support/ranks.h"

#include <bit>
#include <latch>
#include <thread>
#include <vector>

#include "comm/group_access.h"
#include "sched/runtime.h"
#include "support/setting.h"

namespace stretto::test {
namespace {

class FixedHooks final : public detail::LanguageHooks {
 public:
  explicit FixedHooks(bool single_threaded) : single_threaded_(single_threaded) {}
  detail::ThreadExamination examine_threads(const detail::WaitingThreads& waiting) override {
    using enum detail::ThreadState;
    if (waiting.without_limit.empty()) return {waiting.any_with_limit ? kUnclear : kRunning};
    return {single_threaded_ ? kBlocked : kUnclear};
  }

 private:
  bool single_threaded_;
};

decltype(detail::GroupSpec::adjust_tuning) adjustment_for(const World& world) {
  if (world.tiny) return shrink_limits;
  if (world.measures) return nullptr;
  return [](detail::Tuning& /*limits*/, int /*size*/) {};
}

}  // namespace

void MemoryStore::set(const std::string& key, const std::string& value) {
  const std::scoped_lock lock(mutex_);
  values_[key] = value;
}

std::optional<std::string> MemoryStore::get(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  const auto found = values_.find(key);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

void shrink_limits(detail::Tuning& limits, int size) {
  limits.cores = 4;
  limits.chunk = 256;
  limits.smallest_cell = limits.smallest_step = limits.grain = 64;
  limits.buffer = std::max(256, 64 * size);
  limits.long_step = limits.ring = 512;
  limits.one_shot = 400;
  limits.zero_copy = 100;
  limits.cross_memory = 250;
  limits.uncached = 1000;
  limits.eager = limits.max_chunk = 200;
  limits.summary = 512;
  limits.pair_summary = 1024;
  limits.bundled = limits.min_chunk = 64;
  limits.unsent = 1000;
  limits.unexpected = 8000;
  limits.early = 150;
  limits.fused = 2000;
  limits.direct_hosts = 4;
}

Rank::Rank(detail::Runtime& runtime, Store& store, int rank, const World& world, Wires* wires)
    : runtime(runtime),
      store(store),
      wires(wires),
      world(world),
      rank(rank),
      group(join("world", rank, world.size)) {}

Group Rank::join(const std::string& name, int rank, int size) {
  const detail::GroupSpec spec = {
      .rank = rank,
      .size = size,
      .options = {.name = name, .timeout = world.timeout, .parallel = world.parallel},
      .prefers_ucx = false,
      .runtime = [this]() -> detail::Runtime& { return runtime; },
      .adjust_tuning = adjustment_for(world)};
  const detail::Connect connect = [&](const std::string& key, const detail::AllGather&) {
    return wires->connect(key, rank);
  };
  return detail::GroupAccess::wrap(detail::Communicator::join(spec, store, connect));
}

std::shared_ptr<void> Rank::shared_memory(std::size_t bytes) const {
  return runtime.endpoint().heap().allocate(bytes);
}

void run_ranks(const World& world, const std::function<void(Rank&)>& body) {
  const auto process_table = std::make_shared<detail::ProcessTable>();
  MemoryStore store;
  Wires wires;
  const Setting hosts("STRETTO_PRETEND_HOSTS", world.hosts);
  const Setting network("STRETTO_NETWORK", world.on_ucx ? "ucx" : "");
  FixedHooks program(world.single_threaded);
  std::mutex mutex;
  std::exception_ptr first;
  std::latch finished(world.size);
  std::vector<std::thread> threads;
  threads.reserve(world.size);
  for (int number = 0; number < world.size; ++number) {
    threads.emplace_back([&, number] {
      pthread_setname_np(pthread_self(), "rank");
      detail::Runtime runtime(process_table);
      runtime.set_hooks(program);
      try {
        Rank rank(runtime, store, number, world, &wires);
        body(rank);
      } catch (...) {
        const std::scoped_lock lock(mutex);
        if (!first) first = std::current_exception();
      }
      finished.arrive_and_wait();
    });
  }
  for (std::thread& thread : threads) thread.join();
  if (first) std::rethrow_exception(first);
}

const detail::Channel& channel_of(const Group& group) {
  return detail::GroupAccess::communicator(group).current_channel();
}

Error error_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    return error;
  }
  throw std::logic_error("nothing was thrown");
}

}  // namespace stretto::test

#ifdef __SANITIZE_THREAD__
// Copies of an exception share its message through a reference count inside libstdc++, which is not
// instrumented. ThreadSanitizer would therefore report the last copy's release as a race.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:std::runtime_error::";
}
#endif
