#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "comm/communicator.h"
#include "sched/runtime.h"
#include "stretto/stretto.h"
#include "support/wires.h"
#include "transport/shm/channel.h"
#include "transport/tuning.h"

namespace stretto::test {

using namespace std::chrono_literals;

class MemoryStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

// Makes the limits so small that a message of a few hundred bytes takes every rare path.
void shrink_limits(detail::Tuning& limits, int size);

struct World {
  int size = 2;
  bool tiny = false;
  std::chrono::milliseconds timeout = 60s;
  // What each rank's program says about its threads.
  bool single_threaded = true;
  Parallel parallel = {};
  const char* hosts = "";  // As STRETTO_PRETEND_HOSTS.
  bool on_ucx = false;     // Over loopback, in place of the Wires.
  bool measures = false;   // Whether the set-up measures thresholds, which sanitizers make slow.
};

// A rank with a runtime of its own.
class Rank {
 public:
  Rank(detail::Runtime& runtime, Store& store, int rank, const World& world,
       Wires* wires = nullptr);

  Group join(const std::string& name, int rank, int size);
  std::shared_ptr<void> shared_memory(std::size_t bytes) const;

  detail::Runtime& runtime;
  Store& store;
  Wires* wires;
  World world;
  int rank;
  Group group;
};

// Runs the ranks as threads on one mapping, which is all that ThreadSanitizer can see. Rethrows the
// first exception.
void run_ranks(const World& world, const std::function<void(Rank&)>& body);

// The group's channel for the calling thread's stream. No call may be running on it.
const detail::Channel& channel_of(const Group& group);

// What `body` throws. It is an error if that is not an Error.
Error error_of(const std::function<void()>& body);

}  // namespace stretto::test
