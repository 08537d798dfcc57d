#include "support/ranks.h"

#include <bit>
#include <latch>
#include <thread>
#include <vector>

#include "collectives/host_communicator.h"
#include "comm/create_group.h"
#include "sched/runtime.h"
#include "support/setting.h"

namespace stretto::test {
namespace {

class FixedHooks final : public detail::LanguageHooks {
 public:
  explicit FixedHooks(bool single_threaded) : single_threaded_(single_threaded) {}
  bool single_threaded() override { return single_threaded_; }

 private:
  bool single_threaded_;
};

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

detail::Tuning tiny_limits(int size) {
  const std::vector<detail::RankResources> resources(size, {.machine = detail::Machine::read()});
  detail::Tuning limits = detail::Tuning::derive(resources);
  limits.cores = 4;
  limits.chunk = 256;
  limits.smallest_cell = limits.smallest_step = limits.grain = 64;
  limits.buffer = std::max(256, 64 * size);
  limits.long_step = limits.ring = 512;
  limits.one_shot = 400;
  limits.zero_copy = 100;
  limits.uncached = 1000;
  limits.eager = limits.max_chunk = 200;
  limits.summary = 512;
  limits.bundled = limits.min_chunk = 64;
  return limits;
}

Rank::Rank(detail::Runtime& runtime, Store& store, int rank, const World& world, Wires* wires)
    : runtime(runtime),
      store(store),
      wires(wires),
      world(world),
      rank(rank),
      group(join("world", rank, world.size)) {}

Group Rank::join(detail::Setup setup) const {
  const detail::Tuning limits = tiny_limits(setup.size);
  if (world.tiny) setup.tuning = &limits;
  return detail::GroupAccess::wrap(detail::join(std::move(setup)));
}

Group Rank::join(const std::string& name, int rank, int size) {
  return join({.runtime = &runtime,
               .rank = rank,
               .size = size,
               .options = {.name = name, .timeout = world.timeout, .parallel = world.parallel},
               .store = &store,
               .connect = [&](const std::string& key) { return wires->connect(key, rank); }});
}

Group Rank::subgroup(const std::vector<int>& ranks, const std::string& name) const {
  detail::Setup setup = detail::GroupAccess::communicator(group).subgroup(ranks);
  setup.options.name = name;
  return join(std::move(setup));
}

std::shared_ptr<void> Rank::shared_memory(std::size_t bytes) const {
  return runtime.endpoint().heap().allocate(bytes);
}

void run_ranks(const World& world, const std::function<void(Rank&)>& body) {
  const auto process_table = std::make_shared<detail::ProcessTable>();
  MemoryStore store;
  Wires wires;
  const Setting hosts("STRETTO_PRETEND_HOSTS", world.hosts);
  FixedHooks program(world.single_threaded);
  std::mutex mutex;
  std::exception_ptr first;
  std::latch finished(world.size);
  std::vector<std::thread> threads;
  threads.reserve(world.size);
  for (int number = 0; number < world.size; ++number) {
    threads.emplace_back([&, number] {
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

Error error_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    return error;
  }
  throw std::logic_error("nothing was thrown");
}

}  // namespace stretto::test
