#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/backoff.h"
#include "runtime/board.h"
#include "runtime/communicator.h"
#include "runtime/engine.h"
#include "runtime/program.h"
#include "runtime/progress.h"
#include "runtime/streams.h"
#include "shm/node.h"

namespace stretto::detail {

// All that a process's groups share. A program has one; tests make one for each rank, and run the
// ranks as threads. It outlives its groups.
class Runtime {
 public:
  explicit Runtime(std::shared_ptr<Directory> directory = std::make_shared<Directory>());

  Node& node() { return node_; }
  Engine& engine() { return engine_; }
  Board& board() { return board_; }
  Record& record() { return record_; }
  Doorbell& doorbell() { return node_.self()->doorbell(); }
  std::uint64_t id() const { return node_.address().id; }

  Program& program() { return *program_.load(); }
  // It must outlive the runtime.
  void set_program(Program& program) { program_.store(&program); }

  bool in_forked_child() const { return fork_.in_child(); }
  void check_not_forked() const {
    if (in_forked_child()) throw_forked();
  }

  // In a forked child the memory and the peers are still the parent's, so there it never deletes.
  template <class T>
  std::shared_ptr<T> owning(T* object) {
    return {object, [fork = fork_](T* self) {
              if (!fork.in_child()) delete self;
            }};
  }

  std::shared_ptr<Lane> lane_of(StreamId stream);

  // The worst among the live groups.
  Crowding crowding() const { return crowding_.load(std::memory_order_relaxed); }
  void count_group(Crowding crowding, int change);

  void enrol(const std::shared_ptr<Communicator>& group);
  // `tell` hears what expect_end does, and once more, with `now`, when all groups are closed.
  void on_end(std::function<void(Life end, bool now)> tell);

  // Says how the process will have ended if it now vanishes.
  void expect_end(Life end);

  // For the end of the process: lets work in flight finish if it can, then closes every group.
  void leave(Life end);

  // Releases the ranges once `unused` says that no peer can touch them.
  void retire(std::vector<Range> ranges, std::function<bool()> unused);
  void release_retired();

  void set_last_error(const std::string& message);
  // The flag that lets one waiting thread at a time publish what it awaits.
  std::atomic<bool>& publishing() { return publishing_; }
  std::string suspected_cycle();
  void set_suspected_cycle(const std::string& cycle);

 private:
  struct Retired {
    std::vector<Range> ranges;
    std::function<bool()> unused;
  };

  [[noreturn]] static void throw_forked();
  void tell_of_end(Life end, bool now);

  ForkGuard fork_;
  Node node_;
  Board& board_;
  Record record_{board_.record};
  Program default_program_;
  std::atomic<Program*> program_ = &default_program_;
  std::atomic<Crowding> crowding_ = Crowding::kRoomy;
  std::atomic<bool> publishing_ = false;

  std::mutex mutex_;
  std::map<StreamId, std::shared_ptr<Lane>> lanes_;
  std::array<int, 3> groups_by_crowding_{};
  std::vector<std::weak_ptr<Communicator>> groups_;
  std::vector<std::function<void(Life, bool)>> told_of_end_;
  std::vector<Retired> retired_;
  std::string suspected_cycle_;

  Engine engine_{*this, doorbell()};
  ProgressThread progress_{*this};
};

}  // namespace stretto::detail
