#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string>

#include "team.h"

namespace bench {

enum class Op : std::uint8_t {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kBroadcast,
  kSendRecv
};
enum class Type : std::uint8_t { kFloat32, kBFloat16, kFloat16 };

struct Args {
  Op op = Op::kAllReduce;
  Type type = Type::kFloat32;
  void* in = nullptr;
  void* out = nullptr;    // The same as `in` for all-reduce, broadcast and send.
  std::size_t count = 0;  // Elements in one rank's part.
  int root = 0;           // Or the sender, whose partner is root ^ 1.
};

// One contender. Each is linked with driver.cpp into a program of its own.
class Library {
 public:
  virtual ~Library() = default;

  virtual bool supports(Op op, Type type) const = 0;
  // Blocks. Reductions are sums.
  virtual void run(const Args& args) = 0;

  virtual std::shared_ptr<void> allocate(std::size_t bytes) {
    return {std::aligned_alloc(4096, (bytes + 4095) / 4096 * 4096), std::free};
  }
  // The machine's limits move data without giving any collective's result.
  virtual bool gives_results() const { return true; }
};

std::unique_ptr<Library> make_library(Team& team, const std::string& variant);

}  // namespace bench
