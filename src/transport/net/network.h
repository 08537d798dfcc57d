#pragma once

#include <atomic>
#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/numbers.h"
#include "sched/exit_hook.h"
#include "shm/doorbell.h"
#include "transport/net/engine.h"
#include "transport/net/net_buffer.h"

namespace stretto::detail {

// Says which message is meant, as a communicator and a tag do in MPI.
struct MatchKey {
  // The kind of message, which is unrelated to the shared-memory Channel. For a collective,
  // `channel` holds the hash of the stream's name, with the top bit set.
  enum Channel : std::uint8_t {
    kPing,
    kPong,
    kFailure,
    kClose,
    kStatusRequest,
    kStatusReply,
    kPacket,  // The packets of sends and receives.
  };

  auto operator<=>(const MatchKey&) const = default;

  std::uint64_t group = 0;  // Zero is the network's own.
  std::uint64_t channel = 0;
  std::uint64_t sequence = 0;
  std::uint64_t step = 0;
};

struct NetMessage {
  int from = 0;
  MatchKey key;
  NetBuffer buffer;
};

// Messages of any size between the ranks of a world, over one NetEngine that all the world's groups
// share. A rank's number in the world is its address.
//
// Receives for a few frames of one fixed size are always posted to each peer, so a frame leaves at
// once, a lost connection shows at once, and no mistake of the program's can give the engine a
// wrong size. A message is one frame, or several in a row. The messages from one peer are delivered
// in order, and that peer counts as disconnected only after the last of them.
class Network final : public ExitHook {
 public:
  static constexpr std::size_t kFramePayloadBytes = 257 * kKiB;

  Network(Doorbell& bell, std::unique_ptr<NetEngine> engine, int address, int size);
  ~Network() override;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  // Call it once, before anything else.
  void start();

  // It does not wait. `done` runs when the message has left this process, or has failed to.
  void send(int to, const MatchKey& key, const NetBuffer& buffer, const NetEngine::Done& done = {});

  // Changes after each delivery to a Receiver, and after each `done`.
  std::uint64_t version() const { return version_.load(); }
  void wake_on_change(Sleepers who) { wake_.set(who); }

  struct Connection {
    ExitState exit_state = ExitState::kRunning;
    bool is_open = true;
  };
  Connection connection_to(int address) const;

  // A new value for MatchKey::group, which is the same on all ranks of the group with this name and
  // these addresses. Its epoch, the number of such groups before it, is part of that value.
  std::uint64_t next_group_key(const std::string& name, const std::vector<int>& addresses);

  // A receiver is given all of a group's messages, on the engine's threads, one at a time. Messages
  // that come before it is attached are kept for it, and those that come after it is detached are
  // dropped. While none is attached, a status request gets an empty reply.
  using Receiver = std::function<void(NetMessage)>;
  void attach(std::uint64_t group, Receiver receiver);
  void detach(std::uint64_t group);

  // How far the peer's wall clock is ahead of this one's; zero if it does not answer.
  Duration clock_offset(int peer);

  void on_exit(ExitStage stage, ExitState state) override;

 private:
  struct FrameHeader {
    MatchKey key;
    std::uint64_t message_bytes;
  };

  // The payload of a ping. A process that is leaving says so with it.
  struct Farewell {
    ExitState exit_state = ExitState::kRunning;
    bool is_last = false;  // It will send nothing more, which not every engine would tell the peer.
  };

  struct Pong {
    Duration peer_time;
    Duration arrival_time;
  };

  struct Peer {
    std::mutex sending;  // Keeps the frames of one message together.
    NetBuffer partial;   // The message whose frames are arriving.
    std::size_t partial_bytes = 0;
    std::atomic<ExitState> announced = ExitState::kRunning;
    std::atomic<bool> said_last = false;
    std::atomic<bool> lost = false;
  };

  void post_frame(int from, const NetBuffer& frame);
  void on_frame(int from, const NetBuffer& frame);
  void deliver(NetMessage message);
  void changed();

  // network_ping.cpp
  void on_ping(const NetMessage& ping);
  void on_pong(const NetMessage& pong);
  std::optional<Pong> await_pong(int from, std::uint64_t sequence, Clock::time_point deadline);
  void say_farewell(Farewell farewell) noexcept;

  Doorbell& bell_;
  int address_;
  std::vector<Peer> peers_;
  bool started_ = false;
  std::atomic<std::uint64_t> version_ = 0;
  WakeRequest wake_;

  std::mutex pongs_mutex_;
  std::map<std::pair<int, std::uint64_t>, Pong> pongs_;  // By sender and sequence.
  std::atomic<std::uint64_t> pings_ = 0;
  std::atomic<bool> said_last_ = false;

  std::mutex groups_mutex_;  // Held while a receiver runs.
  std::map<std::uint64_t, std::uint64_t> next_epochs_;
  std::map<std::uint64_t, Receiver> receivers_;
  std::map<std::uint64_t, std::vector<NetMessage>> early_;
  std::set<std::uint64_t> detached_;

  std::unique_ptr<NetEngine> engine_;
};

}  // namespace stretto::detail
