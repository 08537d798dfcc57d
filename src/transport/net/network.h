#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "call/call.h"
#include "sched/exit_hook.h"
#include "shm/doorbell.h"
#include "status/status_page.h"
#include "transport/net/buffer_pool.h"
#include "transport/net/engine.h"
#include "transport/net/transfers.h"

namespace stretto::detail {

// Messages between the ranks of a world, over one NetEngine that all the world's groups share. A
// rank's number in the world is its address. Every message is received as soon as it arrives: into
// a buffer that has been posted for it, or else into one of the network's own. The messages from
// one peer are delivered in order, except for news of a failure, and that peer counts as
// disconnected only after the last of them.
//
// An engine may connect on first use, so a rank need not be connected to one that dies. Each rank
// therefore keeps connections to its two neighbours in the ring of the ranks that are still there.
// News of an exit, a death or a group's failure is passed on to both neighbours once, and every new
// connection starts with all news so far. So the news gets round the ring while it is being mended.
// News could overtake the messages of the rank that it is about. It therefore counts only if no
// message has come from that rank, or if the connection to it has ended.
//
// The order of locks is `delivery_mutex_`, `news_mutex_`, a peer's `sending`, the engine's own,
// `posted_mutex_`.
class Network final : public ExitHook, public RemoteProcesses, private NetEngine::Listener {
 public:
  Network(Doorbell& bell, std::unique_ptr<NetEngine> engine, int address, int size);
  ~Network() override;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  // Call it once, before anything else. `status` answers the peers' questions, unless it is null.
  void start(ProcessStatus* status = nullptr);

  const NetEngine::Traits& traits() const { return traits_; }
  const BufferPool& pool() const { return pool_; }

  // It does not wait. `done` runs when the message has left this process, or has failed to.
  void send(int to, const MatchKey& key, const NetBuffer& buffer, NetEngine::Done done = {},
            std::size_t offset = 0);

  // Memory of the program's into which the messages with one key go, each at its offset.
  struct PostedBuffer {
    std::span<std::byte> bytes;
    const BufferGuard* guard = nullptr;
    std::shared_ptr<Transfers> transfers;
  };
  // Unlike a receive in MPI, this only chooses the place: the message is delivered in the usual
  // way. One that has begun to arrive before this call still gets a buffer of the network's.
  void post(int from, const MatchKey& key, PostedBuffer buffer);
  void unpost(int from, const MatchKey& key);
  // For a call that has failed: when this returns, the engine no longer touches any memory that was
  // lent to it for these transfers. A peer with which they do not finish soon is disconnected.
  void reclaim(std::span<const std::shared_ptr<Transfers>> all);

  // A thread that waits for the network calls this in its loop.
  void poll() { engine_->poll(); }
  // Changes after each delivery to a Receiver, and after each `done`.
  std::uint64_t version() const { return version_.load(); }
  void wake_on_change(Sleepers who);

  // A new value for MatchKey::group, which is the same on all ranks of the group with this name and
  // these addresses. Its epoch, the number of such groups before it, is part of that value.
  std::uint64_t next_group_key(const std::string& name, const std::vector<int>& addresses);

  // A receiver is given all of a group's messages, on any thread, one at a time. Messages that come
  // before it is attached are kept for it, and those that come after it is detached are dropped.
  // While none is attached, a status request gets an empty reply.
  using Receiver = std::function<void(NetMessage)>;
  void attach(std::uint64_t group, Receiver receiver);
  // Whoever then asks about the group gets a kClose with `last_vote`.
  void detach(std::uint64_t group, std::string_view last_vote = {});

  // It is in network_questions.cpp.
  PendingAnswer ask(int address, const std::string& question) override;

  // The rest is in network_liveness.cpp.
  struct Connection {
    ExitState exit_state = ExitState::kRunning;
    bool is_open = true;   // It is also true while no connection has been needed.
    bool was_cut = false;  // This rank has disconnected it, in `reclaim`.
  };
  Connection connection_to(int address) const;
  // Whether this rank has opened a connection to that one, or has accepted one from it.
  bool has_connected_to(int address) const { return peers_[address].is_greeted.load(); }
  bool has_heard_from(int address) const { return peers_[address].is_heard.load(); }
  // This rank's successor and predecessor in the ring of all ranks.
  std::array<int, 2> first_neighbours() const;

  // Makes a failure, as Failure::encode writes it, known to all ranks of the world.
  void spread_failure(std::uint64_t group, const std::string& failure);

  // Makes this process's exception known to all ranks, if it has one. It travels ahead of any later
  // news that the process has left.
  void spread_own_exception();
  std::string exception_of(int address) override;
  ExitState exit_state_of(int address) const override;

  // How far the peer's wall clock is ahead of this one's; zero if it does not answer.
  Duration clock_offset(int peer);

  void on_exit(ExitStage stage, ExitState state) override;

 private:
  // The payload of a ping. A process that is leaving says so with it.
  struct Farewell {
    bool operator==(const Farewell&) const = default;

    ExitState exit_state = ExitState::kRunning;
    bool is_last = false;  // It will send nothing more, which not every engine would tell the peer.
  };

  struct Pong {
    Duration peer_time;
    Duration arrival_time;
  };

  struct Peer {
    // It is held during a send, so that a message's number is used up only if the send succeeds.
    std::mutex sending;
    std::uint64_t messages_sent = 0;
    std::atomic<int> arriving = 0;  // The messages of which only the header is here.
    // `delivery_mutex_` guards these three.
    std::uint64_t messages_delivered = 0;
    std::map<std::uint64_t, NetMessage> out_of_order;
    bool is_broken = false;  // The engine has reported an error.

    std::atomic<bool> is_greeted = false;
    std::atomic<bool> is_heard = false;
    std::atomic<bool> was_cut = false;
    std::atomic<bool> is_lost = false;  // It is broken, and no receive is in flight.
    std::atomic<Farewell> own_farewell = Farewell();
    std::atomic<Farewell> news = Farewell();  // What has been passed on about it.
  };

  Destination on_header(const NetHeader& header) override;
  void on_lost(int from) override;
  bool has_sleepers() const override { return wake_.is_set(); }
  void send_now(int to, const MatchKey& key, const NetBuffer& buffer, NetEngine::Done done = {},
                std::size_t offset = 0);
  void on_payload(NetMessage message, std::uint64_t number, bool ok);
  void changed();

  // These need `delivery_mutex_`.
  void deliver(NetMessage message);
  void deliver_to_group(NetMessage message);
  void settle_loss(int from);
  void on_ping(const NetMessage& ping);
  void on_pong(const NetMessage& pong);
  void on_question(const NetMessage& question);
  void on_answer(const NetMessage& answer);

  // These take `news_mutex_`.
  void greet(int to);
  void spread_exit(int address, Farewell farewell);
  // Returns false if that rank's exception is known already.
  bool pass_on_exception(int address, const NetBuffer& exception);
  // Returns false if a failure of this group has been passed on before.
  bool pass_on_failure(std::uint64_t group, const NetBuffer& failure);
  std::optional<NetMessage> news_of_failure(std::uint64_t group);

  // These need it.
  void greet_locked(int to);
  void mend_ring();
  void tell_neighbours(const MatchKey& key, const NetBuffer& news);

  enum class Side : std::uint8_t { kSuccessor, kPredecessor };
  // The nearest rank on that side that is still there, which may be this one.
  int neighbour(Side side) const;

  // Returns the ranks that it has sent the message to.
  std::vector<int> send_to_connected(const MatchKey& key, const NetBuffer& message);
  std::optional<Pong> await_pong(int from, std::uint64_t sequence, Clock::time_point deadline);
  void ping_connected(Farewell farewell, Clock::time_point deadline);
  void say_farewell(Farewell farewell) noexcept;

  Doorbell& bell_;
  int address_;
  NetEngine::Traits traits_;
  BufferPool pool_;
  std::vector<Peer> peers_;
  bool started_ = false;
  ProcessStatus* status_ = nullptr;
  std::atomic<std::uint64_t> version_ = 0;
  WakeRequest wake_;

  std::mutex posted_mutex_;
  std::map<std::pair<MatchKey, int>, PostedBuffer> posted_;

  std::mutex pongs_mutex_;
  std::map<std::pair<int, std::uint64_t>, Pong> pongs_;  // By sender and sequence.
  std::atomic<std::uint64_t> pings_ = 0;
  std::atomic<bool> said_last_ = false;

  std::mutex questions_mutex_;
  std::uint64_t questions_ = 0;
  // By the asked rank and the question's sequence.
  std::map<std::pair<int, std::uint64_t>, std::promise<std::string>> unanswered_;

  // The entries that stay after a group is gone come from `news_memory_` and `groups_memory_`. On
  // the ordinary heap, these small, long-lived blocks would keep the allocator from reusing the
  // freed tensors around them.
  std::mutex news_mutex_;
  std::pmr::monotonic_buffer_resource news_memory_;
  // The failures and exceptions that have been passed on.
  std::pmr::map<MatchKey, std::pmr::string> news_{&news_memory_};
  std::map<int, std::string> exceptions_;

  std::mutex delivery_mutex_;  // Held while a receiver runs.
  std::pmr::monotonic_buffer_resource groups_memory_;
  std::pmr::map<std::uint64_t, std::uint64_t> next_epochs_{&groups_memory_};
  std::map<std::uint64_t, Receiver> receivers_;
  std::map<std::uint64_t, std::vector<NetMessage>> before_set_up_;
  // This rank's last vote in each group that has been detached.
  std::pmr::map<std::uint64_t, std::pmr::string> detached_{&groups_memory_};

  std::unique_ptr<NetEngine> engine_;
};

}  // namespace stretto::detail
