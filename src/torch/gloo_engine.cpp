#include "torch/gloo_engine.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>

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

constexpr int kDataTag = 0;
constexpr int kSentinelTag = 1;  // Nothing is ever sent with it.
constexpr auto kSentinelInterval = std::chrono::milliseconds(100);

// A wait of Gloo's cannot be polled, and one that times out fails every connection. So the sends to
// each peer, and the receives from it, have a thread that waits for them in turn, with no limit
// that could ever pass.
//
// When a connection is lost, Gloo fails the transfers that are queued on it, but not one that it is
// in the middle of, whose wait would never end. So a receive that never matches, the sentinel, is
// posted to each peer. One more thread looks at the sentinels, and when one has failed, it aborts
// the waits that stand still on that connection.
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
      for (Queue* queue : {&peer.sends, &peer.receives}) {
        queue->thread = detail::start_thread("stretto-gloo", [this, queue] { serve(*queue); });
      }
      peer.sentinel = start_transfer(false, rank, kSentinelTag, {&sentinel_byte_, 1});
    }
    watcher_ = detail::start_thread("stretto-gloo", [this] { watch_sentinels(); });
  }

  void send(int peer, std::span<const std::byte> bytes, Done done) override {
    post(true, peer, {const_cast<std::byte*>(bytes.data()), bytes.size()}, std::move(done));
  }

  void receive(int peer, std::span<std::byte> bytes, Done done) override {
    post(false, peer, bytes, std::move(done));
  }

  void stop() override {
    {
      const std::scoped_lock lock(mutex_);
      if (stopping_.exchange(true)) return;
    }
    stop_requested_.notify_one();
    if (watcher_.joinable()) watcher_.join();
    for (Peer& peer : peers_) {
      for (Queue* queue : {&peer.sends, &peer.receives}) {
        abort_wait(*queue);
        if (queue->thread.joinable()) queue->thread.join();
      }
    }
  }

  bool stopped() const override { return stopping_.load(); }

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
    std::uint64_t waits_at_last_look = 0;  // The watcher's own.
    std::thread thread;
  };

  struct Peer {
    Queue sends;
    Queue receives;
    Work sentinel;  // Null once the connection is known to be lost.
  };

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

  void post(bool sends, int peer, std::span<std::byte> bytes, Done done) {
    const std::scoped_lock lock(mutex_);  // Gloo counts its calls without a lock.
    if (stopping_.load()) return;
    Posted posted = {std::move(done), start_transfer(sends, peer, kDataTag, bytes)};
    Queue& queue = sends ? peers_[peer].sends : peers_[peer].receives;
    {
      const std::scoped_lock queue_lock(queue.mutex);
      queue.posted.push_back(std::move(posted));
    }
    queue.changed.notify_one();
  }

  // Once a transfer has failed, the later ones are reported as failed without a wait.
  void serve(Queue& queue) const {
    bool ok = true;
    for (std::unique_lock lock(queue.mutex);; queue.posted.pop_front()) {
      queue.changed.wait(lock, [&] { return stopping_.load() || !queue.posted.empty(); });
      if (stopping_.load()) return;
      const Posted& first = queue.posted.front();
      lock.unlock();
      ++queue.waits;
      try {
        ok = ok && first.work && first.work->wait(std::chrono::years(20));
      } catch (const std::exception&) {
        ok = false;
      }
      ++queue.waits;
      if (stopping_.load()) return;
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

  // Aborting a wait would also hide a transfer that has finished. So only a wait that has lasted
  // from one look to the next, on a lost connection, is aborted.
  void watch_sentinels() {
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      if (stop_requested_.wait_for(lock, kSentinelInterval, [&] { return stopping_.load(); }))
        return;
      lock.unlock();
      for (Peer& peer : peers_) {
        if (peer.sentinel && !has_failed(*peer.sentinel)) continue;
        peer.sentinel = nullptr;
        for (Queue* queue : {&peer.sends, &peer.receives}) {
          const std::uint64_t waits = queue->waits.load();
          const bool is_same = std::exchange(queue->waits_at_last_look, waits) == waits;
          if (is_same && waits % 2 == 1) abort_wait(*queue);
        }
      }
    }
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  detail::ParentsSockets sockets_;
  std::byte sentinel_byte_{};
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable stop_requested_;
  std::vector<Peer> peers_;
  std::thread watcher_;
};

}  // namespace

std::unique_ptr<detail::TwoSided> gloo_engine(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& connect) {
  return std::make_unique<GlooEngine>(connect);
}

}  // namespace stretto::adapter
