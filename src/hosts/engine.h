#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "stretto/export.h"

namespace stretto::detail {

// Somebody else's engine, as tagged sends and receives between all ranks of a world. Its
// collectives are of no use here: they match by the order of issue, which differs between ranks
// across streams.
//
// Transfers with one peer and tag match in order, and are reported in order, on a thread of the
// engine's. A receive may be longer than its send, but never shorter. Any thread may post.
class STRETTO_API NetEngine {
 public:
  // False means that the connection is lost. The engine keeps the function, and with it the memory,
  // for as long as its engine may touch that.
  using Done = std::function<void(bool ok)>;

  virtual ~NetEngine() = default;
  virtual void send(int peer, int tag, std::span<const std::byte> bytes, Done done) = 0;
  virtual void receive(int peer, int tag, std::span<std::byte> bytes, Done done) = 0;
  // When it returns, nothing is reported any more. It may be repeated.
  virtual void stop() = 0;
  virtual bool stopped() const = 0;
  // For an engine that the program can end: `farewell` runs first.
  virtual void before_end(const std::function<void()>& /*farewell*/) {}
};

}  // namespace stretto::detail
