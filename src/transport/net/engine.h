#pragma once

#include <cstddef>
#include <functional>

#include "transport/net/message.h"

namespace stretto::detail {

// Active messages between the ranks of a world. When a header arrives, the engine asks its Listener
// where the payload goes, and moves it there. Messages may overtake each other. Any thread may call
// an engine, but only one at a time may send to each peer.
class NetEngine {
 public:
  // False means that the connection is lost. The engine does not touch the payload any more.
  using Done = std::function<void(bool ok)>;

  class Listener {
   public:
    struct Destination {
      NetBuffer buffer;
      Done done;
    };

    virtual ~Listener() = default;
    // The engine may hold its locks during this call, and holds none during the others, or during
    // the Destination's `done`.
    virtual Destination on_header(const NetHeader& header) = 0;
    // No further header comes from this peer. It may be reported more than once.
    virtual void on_lost(int peer) = 0;
    // Whether a thread has gone to sleep until something arrives.
    virtual bool has_sleepers() const = 0;
  };

  struct Traits {
    // A connection is made by the first message in either direction, and not in advance.
    bool connects_lazily = false;
    // The bytes move during `poll`, and not on threads that compete with the caller for its core.
    bool is_polled = false;
    // The size of message beyond which its fixed cost no longer matters.
    std::size_t chunk_bytes = 0;
    // A payload up to this size is copied before `send` returns. A larger one is read from the
    // caller's buffer until `done` runs.
    std::size_t copied_bytes = 0;
  };

  virtual ~NetEngine() = default;

  virtual Traits traits() const = 0;
  // Call it once, before anything below. The listener must outlive `stop`.
  virtual void start(Listener& listener) = 0;

  // Throws if this process could not open one more connection.
  virtual void require_means_to_connect() {}
  // It does not wait. `done` runs when the message has left this process, or has failed to, which
  // may be before `send` returns. For a small message, it may run as soon as a copy is on its way.
  virtual void send(int peer, const NetHeader& header, const NetBuffer& payload, Done done) = 0;
  // Gives the peer up as lost, and makes all transfers with it that use borrowed memory end soon.
  virtual void disconnect(int peer) = 0;

  // Moves what can be moved without waiting.
  virtual void poll() {}
  // The caller is about to sleep and so stops polling. The engine's own thread must take over.
  virtual void hand_over() {}

  // When it returns, nothing is reported and no borrowed memory is touched. It may be repeated.
  virtual void stop() = 0;
  // Whether `stop` has finished.
  virtual bool stopped() const = 0;
  // See TwoSided::before_finalize.
  virtual void before_finalize(const std::function<void()>& /*callback*/) {}
};

}  // namespace stretto::detail
