#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/numbers.h"
#include "call/call.h"
#include "sched/task.h"
#include "stretto/error.h"

namespace stretto::detail {

class NetEngine;
class Network;
class Process;
class Runtime;
struct Tuning;

// What it takes to join a group.
struct Setup {
  Runtime* runtime = nullptr;
  int rank = 0;
  int size = 0;
  GroupOptions options = {};
  // Null if all ranks are known: they then meet in shared memory.
  Store* store = nullptr;
  // Both by rank, or empty. The death of a known process is noticed at once.
  std::vector<int> global_ranks = {};
  std::vector<std::shared_ptr<Process>> known = {};

  // Connects all ranks, if they turn out to be on several hosts, or have no store to meet through.
  // The key is new, and the same on all of them.
  std::function<std::unique_ptr<NetEngine>(const std::string& key)> connect = {};
  // If they are connected already. Only those on this host are known then.
  std::shared_ptr<Network> network = {};
  std::vector<int> addresses = {};

  const Tuning* tuning = nullptr;  // Tests pass tiny limits, the same on all ranks.
  bool silent = false;             // Its calls are parts of another group's, and are not recorded.
};

// For these ranks of a group that has been set up. Throws kInvalidArgument if they make no sense.
Setup part_of(const Setup& whole, const std::vector<int>& ranks);

// One rank's end of a group. Calls go on the calling thread's stream. Any thread may call.
class STRETTO_API Communicator {
 public:
  Communicator(int rank, int size) : rank_(rank), size_(size) {}
  virtual ~Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Validates the call and blocks until it is done. Returns the sender of a receive.
  virtual int run(const Call& call) = 0;

  // The call sequence's calls must be valid. A transfer has exactly one.
  virtual std::shared_ptr<Task> submit(TaskKind kind,
                                       std::unique_ptr<CallSequence> call_sequence) = 0;

  // Fails the group on all ranks.
  virtual void abort() = 0;
  // Likewise, with a cause, before which the group's name is put.
  virtual void fail(ErrorKind kind, const std::string& cause) = 0;

  // Waits for the collectives in flight, which late peers may still need, and ignores their errors.
  virtual void flush() = 0;

  // Leaves the group: gives work in flight `grace` to move, then cancels it. It waits for no idle
  // peer, and may be repeated. The destructor does it too.
  virtual void close(Duration grace) = 0;

  // Why the group refuses calls, if it does.
  virtual std::optional<Error> failure() = 0;

  virtual Duration timeout() const = 0;
  virtual void set_timeout(Duration timeout) = 0;
  // For messages. Only before the first call.
  virtual void rename(const std::string& name) = 0;

  // Prepares the setting up of the group of these ranks.
  virtual Setup subgroup(const std::vector<int>& ranks) const = 0;

  Setup whole() const { return subgroup(iota(size_)); }

  // The same on all ranks. Its upper half is the second, since 1970, in which the group was made.
  virtual std::uint64_t id() const = 0;

  // Whether anybody reads its calls' Annotations.
  virtual bool recorded() const { return false; }

 private:
  int rank_;
  int size_;
};

// How long work in flight may stand still when its group is closed.
inline constexpr Duration kClosingGrace = std::chrono::seconds(1);

}  // namespace stretto::detail
