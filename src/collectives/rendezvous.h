#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "sched/communicator.h"
#include "shm/endpoint.h"

namespace stretto::detail {

// Raise the last part whenever the layout or the meaning of anything shared or sent changes.
inline constexpr std::string_view kProtocol = STRETTO_VERSION "/2";

// Thrown when all ranks have arrived, but on several hosts. The key is new, and the same on all.
struct SeveralHosts {
  std::string key;
};

// Where a rank's block is, or once was: stores keep what earlier groups and runs wrote.
struct BlockAddress {
  std::shared_ptr<Process> process;
  std::uint64_t nonce = 0;
  Offset block = 0;
  int size = 0;
  bool elsewhere = false;  // On another host.
};

// How the ranks of a new group learn of each other's blocks. Making one announces this rank's.
class Rendezvous {
 public:
  static std::unique_ptr<Rendezvous> open(const Setup& setup, std::uint64_t nonce, Offset block);
  virtual ~Rendezvous() = default;

  // Empty if the rank has not been heard from; with a null process if it cannot be reached. Throws
  // if the rank is there but can never be joined.
  virtual std::optional<BlockAddress> look_for(int rank) = 0;

  // After a rank has been seen elsewhere: throws SeveralHosts once that is certain.
  virtual void check_hosts() {}
};

}  // namespace stretto::detail
