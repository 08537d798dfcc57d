#include "mpi/mpi_engine.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/system.h"

namespace stretto::detail {
namespace {

// MPI makes progress only inside its calls, so one thread polls it. That thread spins just after
// anything has happened, and sleeps for longer and longer while nothing does.
class MpiEngine final : public TwoSided {
 public:
  explicit MpiEngine(MPI_Comm original) {
    MPI_Comm_dup(original, &communicator_);
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    // MPI_Finalize deletes this attribute first, so a group may outlive it.
    const auto on_delete = [](MPI_Comm, int, void* self, void*) {
      static_cast<MpiEngine*>(self)->shut_down();
      return MPI_SUCCESS;
    };
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key_, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key_, this);
  }

  ~MpiEngine() override { MpiEngine::stop(); }
  MpiEngine(const MpiEngine&) = delete;
  MpiEngine& operator=(const MpiEngine&) = delete;

  void start() override {
    thread_ = start_thread("stretto-mpi", [this] { poll(); });
  }

  void send(int peer, Tag /*tag*/, std::span<const std::byte> bytes, Completion /*completion*/,
            Done done) override {
    post({true, peer}, std::move(done), [&](MPI_Request* request) {
      return MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, peer, 0,
                       communicator_, request);
    });
  }

  void receive(int peer, Tag /*tag*/, std::span<std::byte> bytes, Done done) override {
    post({false, peer}, std::move(done), [&](MPI_Request* request) {
      return MPI_Irecv(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, peer, 0,
                       communicator_, request);
    });
  }

  // MPI cannot cancel a transfer that has begun.
  bool can_disconnect() const override { return false; }

  void stop() override {
    if (stopping_.load()) return;
    before_finalize_ = nullptr;
    MPI_Comm_delete_attr(MPI_COMM_SELF, key_);
    MPI_Comm_free_keyval(&key_);
  }

  bool stopped() const override { return stopped_.load(); }
  void before_finalize(const std::function<void()>& callback) override {
    before_finalize_ = callback;
  }

 private:
  using Direction = std::pair<bool, int>;  // Whether it sends, and the peer.

  struct Posted {
    MPI_Request request = MPI_REQUEST_NULL;
    bool ok = true;
    Done done;
  };

  template <class Post>
  void post(Direction direction, Done done, Post post_request) {
    const std::scoped_lock lock(mutex_);
    if (stopping_.load()) return;
    Posted& posted = queues_[direction].emplace_back(Posted{.done = std::move(done)});
    posted.ok = post_request(&posted.request) == MPI_SUCCESS;
    last_event_ = Clock::now();
    posted_.notify_one();
  }

  void poll() {
    using namespace std::chrono_literals;
    for (std::unique_lock lock(mutex_); !stopping_.load();) {
      std::vector<Posted> finished;
      bool is_sending = false;
      for (auto& [direction, queue] : queues_) {
        while (!queue.empty()) {
          Posted& first = queue.front();
          int done = 0;
          first.ok = first.ok && MPI_Test(&first.request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS;
          if (first.ok && done == 0) break;
          finished.push_back(std::move(first));
          queue.pop_front();
        }
        is_sending |= !queue.empty() && direction.first;
      }
      if (!finished.empty()) last_event_ = Clock::now();
      const Duration idle = Clock::now() - last_event_;
      if (idle > 200us)
        posted_.wait_for(lock, std::min<Duration>(idle / 8, is_sending ? 200us : 5ms));
      lock.unlock();
      for (const Posted& posted : finished) posted.done(posted.ok);
      std::this_thread::yield();
      lock.lock();
    }
  }

  // MPI may go on using the memory of a request that it has not cancelled, so that is never freed.
  // Nor is the communicator, because a new one that reused its context id could receive the frames
  // that slower ranks are still sending.
  void shut_down() {
    if (before_finalize_) before_finalize_();
    stopping_.store(true);
    if (thread_.joinable()) thread_.join();
    const std::scoped_lock lock(mutex_);
    for (auto& [direction, queue] : queues_) {
      for (Posted& posted : queue) {
        int done = posted.ok ? 0 : 1;
        if (done == 0 && !direction.first) MPI_Cancel(&posted.request);
        if (done == 0) MPI_Test(&posted.request, &done, MPI_STATUS_IGNORE);
        if (done != 0) continue;
        MPI_Request_free(&posted.request);
        new Done(std::move(posted.done));
      }
    }
    queues_.clear();
    stopped_.store(true);
  }

  MPI_Comm communicator_ = MPI_COMM_NULL;
  int key_ = MPI_KEYVAL_INVALID;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> stopped_ = false;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::map<Direction, std::deque<Posted>> queues_;
  Clock::time_point last_event_;
  std::function<void()> before_finalize_;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<TwoSided> make_mpi_engine(MPI_Comm communicator) {
  return std::make_unique<MpiEngine>(communicator);
}

}  // namespace stretto::detail
