#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>

#include "base/numbers.h"
#include "base/text.h"
#include "shm/arena.h"
#include "shm/doorbell.h"
#include "shm/exchange.h"
#include "shm/heap.h"
#include "shm/liveness.h"

namespace stretto::detail {

// Raise the last part whenever the layout or the meaning of anything shared or sent changes.
inline constexpr std::string_view kProtocol = STRETTO_VERSION "/8";

// What every arena starts with.
struct ArenaHeader {
  ShmAddress address() const { return {id, secret}; }

  std::uint64_t protocol = hash_of(kProtocol);
  std::uint64_t id = 0;
  std::uint64_t secret = 0;  // Whoever can read it here has the arena already.
  std::uint64_t pid_namespace = 0;
  int pid = 0;
  const std::uint64_t* id_in_owner = nullptr;  // Where `id` is in the owner's address space.
  Offset status_page = 0;  // Where the runtime tells peers what this process is doing.
  alignas(kFalseSharingBytes) Liveness liveness;
  alignas(kFalseSharingBytes) Doorbell doorbell;
};

// A process, this one or a peer, as seen through its arena.
class Process {
 public:
  explicit Process(std::shared_ptr<Mapping> mapping)
      : mapping_(std::move(mapping)), header_(mapping_->at<ArenaHeader>(0)) {}

  Mapping& mapping() const { return *mapping_; }
  ArenaHeader& header() const { return *header_; }
  ExitState exit_state() const { return header_->liveness.state(); }
  Doorbell& doorbell() const { return header_->doorbell; }
  // Whether a signal or a debugger is known to have stopped it.
  bool stopped() const;
  // Copies from an address in that process, through the kernel. It returns false if the kernel
  // refuses, or if the process is gone, and may then have written anything to `to`.
  bool read(std::byte* to, const std::byte* from, std::size_t bytes) const;

 private:
  std::shared_ptr<Mapping> mapping_;
  ArenaHeader* header_;
};

// The processes whose arenas are mapped here, so that each is mapped once. Ranks that run as
// threads share one process table, and so see each other's memory at the same addresses.
class ProcessTable {
 public:
  std::shared_ptr<Process> find(std::uint64_t id);
  // Returns the earlier entry if another thread was faster.
  std::shared_ptr<Process> add(std::shared_ptr<Process> process);

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<Process>> processes_;
};

// What this process offers to the others on its host: its arena, and a thread that hands the arena
// to them and answers their questions. That thread also holds the robust mutex of Liveness.
class ShmEndpoint {
 public:
  explicit ShmEndpoint(std::shared_ptr<ProcessTable> process_table);
  ~ShmEndpoint();

  ShmAddress address() const { return address_; }
  Arena& arena() { return arena_; }
  Heap& heap() { return heap_; }
  ProcessTable& process_table() { return *process_table_; }
  const std::shared_ptr<Process>& self() const { return self_; }

  // Maps a peer's arena. Returns null if the process cannot be reached, and no value if it has not
  // answered yet.
  std::optional<std::shared_ptr<Process>> attach(ShmAddress address);

  // When it returns, the previous answerer is not running.
  void set_answerer(Answerer answerer);

 private:
  std::shared_ptr<ProcessTable> process_table_;
  ShmAddress address_;
  Arena arena_;
  Heap heap_{arena_};
  std::shared_ptr<Process> self_;
  DescriptorServer server_;
  std::mutex answerer_mutex_;
  Answerer answerer_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace stretto::detail
