#include "torch/gloo_engine.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "base/system.h"
#include "torch/plan.h"
#include "transport/net/parents_sockets.h"

namespace stretto::adapter {
namespace {

// Nothing is ever sent with this tag. The lower ones are the values of TwoSided::Tag.
constexpr int kSentinelTag = 2;
constexpr auto kSentinelInterval = std::chrono::milliseconds(100);
// How many such intervals a peer's second connection may stay silent once its first is lost.
constexpr int kSilentLooks = 20;

// Each pair of ranks has two connections, one for each direction. Gloo sends a message only when
// the receiver has said that it is ready. On a single connection that notice would queue behind the
// data that goes the other way, which halves the rate of a busy link.
//
// A wait of Gloo's cannot be polled, and one that times out fails every connection. So the sends to
// each peer, and the receives from it with each tag, have a thread that waits for them in turn,
// with no limit that could ever pass.
//
// When a connection is lost, Gloo fails the transfers that are queued on it, but not one that it is
// in the middle of, whose wait would never end. So a receive that never matches, the sentinel, is
// posted beside each of those queues. One more thread looks at the sentinels, and when one has
// failed, it aborts the wait that stands still in its queue. A peer with one lost connection is
// given up after 2 s in which no receive from it completes.
class GlooEngine final : public detail::TwoSided {
 public:
  explicit GlooEngine(const std::function<c10::intrusive_ptr<c10d::Backend>()>& connect) {
    sockets_.add_opened_by([&] { gloo_ = connect(); });
    peers_ = std::vector<Peer>(gloo_->getSize());
  }

  ~GlooEngine() override { GlooEngine::stop(); }
  GlooEngine(const GlooEngine&) = delete;
  GlooEngine& operator=(const GlooEngine&) = delete;

  void start() override {
    for (int rank = 0; rank < gloo_->getSize(); ++rank) {
      if (rank == gloo_->getRank()) continue;
      Peer& peer = peers_[rank];
      for (Queue* queue : peer.queues()) {
        queue->thread =
            detail::start_thread("stretto-gloo", [this, &peer, queue] { serve(peer, *queue); });
        const int tag = gloo_tag(kSentinelTag, rank, queue == &peer.sends);
        queue->sentinel = start_transfer(false, rank, tag, {&sentinel_byte_, 1});
      }
    }
    sentinel_thread_ = detail::start_thread("stretto-gloo", [this] { watch_sentinels(); });
  }

  void send(int peer, Tag tag, std::span<const std::byte> bytes, Completion completion,
            Done done) override {
    Queue& queue = peers_[peer].sends;
    post(queue, peer, tag, {const_cast<std::byte*>(bytes.data()), bytes.size()}, std::move(done));
    if (completion == Completion::kImmediate) queue.changed.notify_one();
  }

  void receive(int peer, Tag tag, std::span<std::byte> bytes, Done done) override {
    Queue& queue = tag == Tag::kFrame ? peers_[peer].frame_receives : peers_[peer].payload_receives;
    post(queue, peer, tag, bytes, std::move(done));
    queue.changed.notify_one();
  }

  // Gloo lets go of a transfer's memory when its Work is destroyed, even in the middle of it. The
  // connection is of no use afterwards, and if the peer goes on, Gloo's thread polls it in vain
  // until this engine is destroyed.
  bool can_disconnect() const override { return true; }
  void disconnect(int peer) override {
    peers_[peer].is_disconnected.store(true);
    for (Queue* queue : peers_[peer].queues()) abort_wait(*queue);
  }

  void stop() override {
    {
      const std::scoped_lock lock(mutex_);
      if (stopping_.exchange(true)) return;
    }
    stop_requested_.notify_one();
    if (sentinel_thread_.joinable()) sentinel_thread_.join();
    for (Peer& peer : peers_) {
      for (Queue* queue : peer.queues()) {
        abort_wait(*queue);
        if (queue->thread.joinable()) queue->thread.join();
      }
      // These may be on the program's memory.
      for (Queue* queue : {&peer.sends, &peer.payload_receives}) {
        const std::scoped_lock lock(queue->mutex);
        queue->posted.clear();
      }
    }
    stopped_.store(true);
  }

  bool stopped() const override { return stopped_.load(); }

 private:
  using Work = c10::intrusive_ptr<c10d::Work>;

  struct Posted {
    Done done;
    Work work;  // Null if Gloo refused it. It is destroyed before the memory that `done` holds.
  };

  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Posted> posted;
    std::atomic<std::uint64_t> waits = 0;  // Odd while the thread is inside a wait of Gloo's.
    std::uint64_t waits_at_last_look = 0;  // Only look_at uses it.
    Work sentinel;                         // After `start`, only look_at uses it.
    // Its sentinel has failed, or Gloo has refused a transfer. No later one is given to Gloo, which
    // would match it in the place of the missing one.
    std::atomic<bool> is_broken = false;
    std::thread thread;
  };

  struct Peer {
    std::array<Queue*, 3> queues() { return {&sends, &frame_receives, &payload_receives}; }

    Queue sends;
    Queue frame_receives;
    Queue payload_receives;
    std::atomic<bool> is_disconnected = false;
    int silent_looks = 0;  // Only look_at uses it.
  };

  // ProcessGroupGloo takes a tag modulo the number of its devices to choose the connection.
  int gloo_tag(int tag, int peer, bool is_outgoing) const {
    const bool leads_to_higher_rank = is_outgoing == (peer > gloo_->getRank());
    return tag * kGlooDevices + (leads_to_higher_rank ? 1 : 0);
  }

  Work start_transfer(bool sends, int peer, int tag, std::span<std::byte> bytes) {
    const BareDispatch bare;
    const at::DisableRecordFunctionGuard unseen;
    std::vector<at::Tensor> tensors = {at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
    try {
      return sends ? gloo_->send(tensors, peer, tag) : gloo_->recv(tensors, peer, tag);
    } catch (const std::exception&) {
      return nullptr;  // The connection is lost.
    }
  }

  void post(Queue& queue, int rank, Tag tag, std::span<std::byte> bytes, Done done) {
    const std::scoped_lock lock(mutex_);  // Gloo counts its calls without a lock.
    if (stopping_.load()) return;
    const Peer& peer = peers_[rank];
    const bool sends = &queue == &peer.sends;
    Posted posted = {std::move(done), nullptr};
    if (!peer.is_disconnected.load() && !queue.is_broken.load()) {
      posted.work =
          start_transfer(sends, rank, gloo_tag(static_cast<int>(tag), rank, sends), bytes);
    }
    if (!posted.work) queue.is_broken.store(true);
    const std::scoped_lock queue_lock(queue.mutex);
    queue.posted.push_back(std::move(posted));
  }

  // Once a transfer has failed, the later ones are reported as failed without a wait.
  void serve(const Peer& peer, Queue& queue) const {
    bool ok = true;
    for (std::unique_lock lock(queue.mutex);; queue.posted.pop_front()) {
      queue.changed.wait(lock, [&] { return stopping_.load() || !queue.posted.empty(); });
      if (stopping_.load()) return;
      Posted& first = queue.posted.front();
      lock.unlock();
      ++queue.waits;
      try {
        ok = ok && !peer.is_disconnected.load() && first.work &&
             first.work->wait(std::chrono::years(20));
      } catch (const std::exception&) {
        ok = false;
      }
      ++queue.waits;
      if (stopping_.load()) return;
      if (!ok) {
        const std::scoped_lock against_abort_wait(queue.mutex);
        first.work = nullptr;
      }
      first.done(ok);
      lock.lock();
    }
  }

  static void abort_wait(Queue& queue) {
    const std::scoped_lock lock(queue.mutex);
    if (!queue.posted.empty() && queue.posted.front().work) queue.posted.front().work->abort();
    queue.changed.notify_one();
  }

  // An aborted wait returns at once, but throws instead if the transfer has failed.
  static bool has_failed(c10d::Work& sentinel) {
    try {
      sentinel.abort();
      sentinel.wait(std::chrono::years(20));
      return false;
    } catch (const std::exception&) {
      return true;
    }
  }

  void watch_sentinels() {
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      if (stop_requested_.wait_for(lock, kSentinelInterval, [&] { return stopping_.load(); }))
        return;
      lock.unlock();
      for (int rank = 0; rank < gloo_->getSize(); ++rank) {
        if (rank != gloo_->getRank()) look_at(rank);
      }
    }
  }

  // Aborting a wait would also hide a transfer that has finished. So only a wait that has lasted
  // from one look to the next, in a broken queue, is aborted.
  void look_at(int rank) {
    Peer& peer = peers_[rank];
    bool has_broken_queue = false;
    bool has_received = false;
    for (Queue* queue : peer.queues()) {
      if (!queue->sentinel || has_failed(*queue->sentinel)) {
        queue->sentinel = nullptr;
        queue->is_broken.store(true);
      }
      const std::uint64_t waits = queue->waits.load();
      const bool has_moved = std::exchange(queue->waits_at_last_look, waits) != waits;
      if (has_moved && queue != &peer.sends) has_received = true;
      if (!queue->is_broken.load()) continue;
      has_broken_queue = true;
      if (!has_moved && waits % 2 == 1) abort_wait(*queue);
    }
    if (has_received) peer.silent_looks = 0;
    if (has_broken_queue && peer.silent_looks < kSilentLooks) ++peer.silent_looks;
    if (peer.silent_looks == kSilentLooks) disconnect(rank);
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  detail::ParentsSockets sockets_;
  std::byte sentinel_byte_{};
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> stopped_ = false;
  std::mutex mutex_;
  std::condition_variable stop_requested_;
  std::vector<Peer> peers_;
  std::thread sentinel_thread_;
};

}  // namespace

std::unique_ptr<detail::TwoSided> gloo_engine(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& connect) {
  return std::make_unique<GlooEngine>(connect);
}

}  // namespace stretto::adapter
