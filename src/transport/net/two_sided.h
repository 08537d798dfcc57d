#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "stretto/export.h"

namespace stretto::detail {

// Another library's sends and receives between all ranks of a world: Gloo's or MPI's. Its
// collectives are of no use here, because they match by the order of issue, which differs between
// ranks across streams.
//
// The sends to one peer with one tag match its receives with that tag in order. The library calls
// each `Done` on one of its own threads, in order for the receives with a tag from a peer. A `Done`
// may call `send` and `receive`, so the library must not hold a lock that they take. When a
// connection is lost, every transfer on it that has not finished is reported as failed, even one
// that was half done. A receive may be longer than its send, but never shorter. Any thread may
// post, and posting starts no thread.
class STRETTO_API TwoSided {
 public:
  // False means that the connection is lost. The library does not touch the transfer's memory any
  // more. Until then it keeps the function, and so the memory that the function has captured.
  using Done = std::function<void(bool ok)>;

  enum class Tag : std::uint8_t { kFrame, kPayload };
  // Calling a send's `Done` costs the library a context switch, which several sends can share. A
  // deferred one may wait for the next immediate send to that peer, which may never come.
  enum class Completion : std::uint8_t { kImmediate, kDeferred };

  virtual ~TwoSided() = default;

  // Starts the threads, before the first transfer. If it throws, the connections stay open until
  // this object is destroyed, so the cause can reach the peers before they see them close.
  virtual void start() = 0;
  virtual void send(int peer, Tag tag, std::span<const std::byte> bytes, Completion completion,
                    Done done) = 0;
  virtual void receive(int peer, Tag tag, std::span<std::byte> bytes, Done done) = 0;

  // Whether `disconnect` works. If it does not, the tag kPayload is never used.
  virtual bool can_disconnect() const = 0;
  // Makes all transfers with the peer fail soon, and all later ones too.
  virtual void disconnect(int /*peer*/) {}

  // When it returns, nothing is reported any more. It may be repeated.
  virtual void stop() = 0;
  virtual bool stopped() const = 0;
  // For a library that the program can shut down, as MPI_Finalize does: `callback` runs first.
  virtual void before_finalize(const std::function<void()>& /*callback*/) {}
};

}  // namespace stretto::detail
