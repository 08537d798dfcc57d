#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "base/clock.h"
#include "base/numbers.h"
#include "hosts/engine.h"
#include "hosts/net_buffer.h"
#include "shm/doorbell.h"
#include "shm/liveness.h"

namespace stretto::detail {

// What a message is about. Group zero is the network's own.
struct MatchKey {
  // Other channels are the hashes of streams' names.
  enum Channel : std::uint8_t { kPing, kPong, kCard, kClock, kNotice, kAnswer, kMail, kCts, kData };

  auto operator<=>(const MatchKey&) const = default;

  std::uint64_t group = 0;
  std::uint64_t channel = 0;
  std::uint64_t serial = 0;
  std::uint64_t step = 0;
};

// Counts messages that have not yet left this process.
struct Outbox {
  std::atomic<std::size_t> unsent = 0;
  std::atomic<bool> lost = false;
};

// Messages of any size between the ranks of a world, which all its groups share. A rank's number in
// the world is its address.
//
// Receives for a few frames of one fixed size are always posted to each peer, so a frame leaves at
// once, and a lost connection shows at once. A frame holds a key, a size and, if it fits, the
// message. A longer message follows under the second tag, where its receive is posted when the
// frame is read, with that very size: so no mistake of the program's can give the engine a wrong
// one. Messages wait in the inbox until they are taken, so none holds up another.
class Network {
 public:
  static constexpr std::size_t kFramedBytes = 257 * kKiB;

  struct Message {
    int from = 0;
    MatchKey key;
    NetBuffer buffer;
  };

  // Is given a group's notices, on the engine's threads.
  using Listener = std::function<void(const Message&)>;

  struct Host {
    int number = 0;
    std::string name;
  };

  Network(Doorbell& bell, std::unique_ptr<NetEngine> engine, int address, int size);
  ~Network();
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  // None of these waits.
  void send(int to, const MatchKey& key, const NetBuffer& buffer,
            const std::shared_ptr<Outbox>& outbox = {});
  std::optional<NetBuffer> take(int from, const MatchKey& key);
  // All of the group's messages on kMail, in the order of their arrival. They must fit in frames.
  std::deque<Message> take_mail(std::uint64_t group);

  // Changes whenever there may be something new to take, or an outbox has changed.
  std::uint64_t version() const { return version_.load(); }
  void wake_on_change(Sleepers who) { wake_.set(who); }

  struct Peer {
    ExitState end = ExitState::kKilled;  // What it has said that its end will be.
    bool lost = false;
    bool quiet = true;  // No message of its is half here.
  };
  Peer peer(int address);

  // A key for the next group of this name and these addresses. It is the same on all its ranks.
  std::uint64_t next_key(const std::string& name, const std::vector<int>& addresses);
  // Until `forget`. A group without a listener answers any question with an empty message.
  void listen(std::uint64_t group, Listener listener);
  void forget(std::uint64_t group);

  // How far the peer's wall clock is ahead of this one's; zero if it does not answer.
  Duration clock_offset(int peer);
  // Tells all peers how this process ends, and waits a moment until they have all that it has sent.
  // After the `last` time they count it as lost, which not every engine would tell them.
  void announce(ExitState end, bool last);
  void stop() { engine_->stop(); }

  std::vector<Host> hosts;  // By address. Filled in once, before any group uses it.

 private:
  struct Frame {
    MatchKey key;
    std::uint64_t bytes;
  };

  struct Link {
    std::mutex sending;  // Keeps frames and long messages in one order.
    std::atomic<ExitState> end = ExitState::kKilled;
    std::atomic<bool> lost = false;
    std::atomic<int> arriving = 0;
  };

  void await_frame(int from, const NetBuffer& buffer);
  void read_frame(int from, const NetBuffer& buffer);
  void deliver(Message message);
  void notify(const Message& notice);
  void changed();
  std::optional<NetBuffer> await_pong(int from, std::uint64_t serial, Clock::time_point deadline);

  Doorbell& bell_;
  int address_;
  std::vector<Link> links_;
  std::atomic<std::uint64_t> version_ = 0;
  std::atomic<std::uint64_t> pings_ = 0;
  std::atomic<bool> said_last_ = false;
  WakeRequest wake_;

  std::mutex mutex_;
  std::map<std::pair<MatchKey, int>, NetBuffer> inbox_;
  std::map<std::uint64_t, std::deque<Message>> mail_;
  std::map<std::uint64_t, std::uint64_t> groups_made_;
  std::set<std::uint64_t> forgotten_;  // Written under both mutexes.

  std::mutex listening_;  // Held while a listener runs.
  std::map<std::uint64_t, Listener> listeners_;
  std::map<std::uint64_t, std::vector<Message>> unheard_;

  std::unique_ptr<NetEngine> engine_;
};

// What a notice says, in its key's serial.
enum class ControlMessage : std::uint8_t { kFailed, kClosed, kQuestion };

}  // namespace stretto::detail
