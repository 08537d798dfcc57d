#pragma once

#include <coroutine>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "coll/hier/call_summary.h"
#include "coll/hier/coroutine.h"
#include "coll/hier/fused_calls.h"
#include "coll/shm/collective.h"
#include "transport/net/net_transport.h"

namespace stretto::detail {

// The state machine of a collective across hosts. It takes each call of a sequence through the
// handshake, and then through the algorithm for its operation. Those wait in many places, so they
// are coroutines, which this class resumes.
class HierarchicalCollective final : public SupervisedCall {
 public:
  // `channel` is the stream's channel among the ranks of this host.
  HierarchicalCollective(Channel& channel, NetTransport& net, CallSequence& calls)
      : SupervisedCall(channel.group(), channel.transport().runtime().status()),
        channel_(channel),
        net_(net),
        calls_(calls) {}

  Progress advance() override;
  void wake_on_change(Sleepers who) override;
  Error give_up(const Error& cause) override;
  // A collective holds up its peers and its queue, so it matters even if nobody here waits for it.
  Progress inspect(Interest /*interest*/) override {
    return SupervisedCall::inspect(Interest::kAwaited);
  }

  // The rest is for the algorithms, which must await each Coroutine and Suspend immediately, one at
  // a time.
  const Call& call() const { return *call_; }
  // The Call as the program made it. `call` differs from it if Calls have been fused, or if the
  // input has been copied because it overlaps the output.
  const Call& programs_call() const { return *programs_call_; }
  std::span<const Call> upcoming_calls() const { return calls_.upcoming(); }
  std::size_t bytes(std::size_t count) const { return count * size_of(call_->signature.dtype); }
  const Tuning& tuning() const { return channel_.tuning(); }
  bool is_on_named_stream() const { return channel_.stream() != nullptr; }
  CallSummarizer summarizer() const;

  // Each phase of an algorithm numbers its messages by itself.
  enum class Phase : std::uint8_t {
    kHandshake,
    kReportingMismatch,
    kReportingSites,
    kToOwner,
    kFromOwner,
    kBundle,
    kDirect,
    kCredit
  };
  MatchKey key(Phase phase, std::size_t step) const {
    MatchKey key = key_;
    key.step = step << 8 | static_cast<std::uint8_t>(phase);
    return key;
  }

  // Runs the handshake, the first time. A large call may send its first chunks before that, which
  // saves a round trip, but must not write its output. `receive` and `on_host` begin with it.
  Coroutine finish_handshake();
  bool has_begun_handshake() const { return has_begun_handshake_; }

  // For the few small messages of a call. The buffer must not be borrowed.
  void send(int to, const MatchKey& key, const NetBuffer& buffer) {
    net_.send(to, key, buffer, transfers_);
  }
  Coroutine receive(int from, MatchKey key, NetBuffer& into);

  // For chunks, which may be many. A borrowed one must stay as it is until its receiver has it.
  //
  // Credits keep a fast sender from filling a slow receiver's memory. A receiver returns one after
  // each `chunks` that it has taken from a sender, who may be twice that many ahead. The algorithm
  // must be able to finish if a sender can be no more than `chunks` ahead of each receiver.
  void set_credit_window(std::size_t chunks) { credit_window_ = chunks; }
  Coroutine send_chunk(int to, MatchKey key, NetBuffer buffer);
  Coroutine receive_chunk(int from, MatchKey key, NetBuffer& into);
  Coroutine receive_chunk_into(int from, MatchKey key, std::span<std::byte> into);
  // Lets a chunk go straight to where receive_chunk_into will want it. The call must be checked.
  void post(int from, const MatchKey& key, std::span<std::byte> into) {
    if (!into.empty()) net_.post(from, key, {into, call_->guard, transfers_});
  }
  NetBuffer allocate(std::size_t bytes) const { return net_.network()->pool().allocate(bytes); }

  // Runs a collective among this host's ranks, who must all make it. Its root is a local rank.
  Coroutine on_host(const Call& call);
  // Waits until no more than `limit` of this call's messages have yet to leave the process.
  Suspend until_unsent(std::size_t limit);
  Channel& channel() const { return channel_; }

 private:
  // The chunks that this call has exchanged with one peer.
  struct Flow {
    std::size_t sent = 0;
    std::size_t credits_received = 0;
    std::size_t received = 0;
  };

  Coroutine run();
  Coroutine run_call();
  Coroutine run_algorithm();
  Coroutine await_credits(int from, std::size_t credits);
  Coroutine await_shorter_queue();
  // Suspends the running coroutine until `poll` returns kDone.
  Suspend until(std::function<Progress()> poll);
  Awaiting awaiting() override;

  Channel& channel_;
  NetTransport& net_;
  CallSequence& calls_;
  std::shared_ptr<Transfers> transfers_ = std::make_shared<Transfers>();

  const Call* programs_call_ = nullptr;
  const Call* call_ = nullptr;
  std::optional<FusedCalls> fused_;
  std::optional<Snapshot> snapshot_;
  MatchKey key_;
  bool started_ = false;
  bool has_begun_handshake_ = false;
  bool finished_by_handshake_ = false;
  std::size_t early_bytes_ = 0;  // What has been copied, to be sent before the check.
  std::size_t credit_window_ = 1;
  std::map<int, Flow> flows_;

  // What the suspended coroutine waits for.
  std::coroutine_handle<> suspended_;
  std::function<Progress()> poll_;
  std::optional<int> awaited_sender_;
  bool awaits_receivers_ = false;
  std::optional<SingleCall> local_call_;
  std::optional<Collective> local_collective_;
  std::uint64_t steps_ = 0;

  Coroutine coroutine_;
};

// handshake.cpp: makes sure that all ranks made the same call, and sets `finished` if it has also
// written the output, as it does for a small call.
Coroutine handshake(HierarchicalCollective& collective, bool& finished);
// chunked_pipeline.cpp: all_reduce, reduce, reduce_scatter, broadcast and all_gather.
Coroutine chunked_pipeline(HierarchicalCollective& collective);
// stepwise_all_reduce.cpp: all_reduce among many hosts.
Coroutine stepwise_all_reduce(HierarchicalCollective& collective);
// all_to_all.cpp: all_to_all, scatter and gather.
Coroutine all_to_all(HierarchicalCollective& collective);

}  // namespace stretto::detail
