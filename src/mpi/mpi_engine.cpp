#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "base/errors.h"
#include "base/numbers.h"
#include "base/system.h"
#include "comm/create_group.h"
#include "hosts/engine.h"
#include "stretto/mpi.h"

namespace stretto {
namespace {

// MPI advances only while it is asked, so one thread polls: eagerly after anything has happened,
// and ever more rarely after that.
class MpiEngine final : public detail::NetEngine {
 public:
  explicit MpiEngine(MPI_Comm original) {
    MPI_Comm_dup(original, &communicator_);
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
    // MPI_Finalize deletes this attribute first, so a group may outlive it.
    const auto on_delete = [](MPI_Comm, int, void* self, void*) {
      static_cast<MpiEngine*>(self)->withdraw();
      return MPI_SUCCESS;
    };
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key_, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key_, this);
    thread_ = detail::start_thread("stretto-mpi", [this] { poll(); });
  }

  ~MpiEngine() override { MpiEngine::stop(); }
  MpiEngine(const MpiEngine&) = delete;
  MpiEngine& operator=(const MpiEngine&) = delete;

  void send(int peer, int tag, std::span<const std::byte> bytes, Done done) override {
    post({true, peer, tag}, std::move(done), [&](MPI_Request* request) {
      return MPI_Isend(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, peer, tag,
                       communicator_, request);
    });
  }

  void receive(int peer, int tag, std::span<std::byte> bytes, Done done) override {
    post({false, peer, tag}, std::move(done), [&](MPI_Request* request) {
      return MPI_Irecv(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, peer, tag,
                       communicator_, request);
    });
  }

  void stop() override {
    if (!thread_.joinable()) return;
    MPI_Comm_delete_attr(MPI_COMM_SELF, key_);
    MPI_Comm_free_keyval(&key_);
  }

  bool stopped() const override { return stopping_.load(); }
  void before_end(const std::function<void()>& farewell) override { farewell_ = farewell; }

 private:
  using Line = std::tuple<bool, int, int>;  // Whether it sends, the peer and the tag.

  struct Posted {
    MPI_Request request = MPI_REQUEST_NULL;
    bool ok = true;
    Done done;
  };

  template <class Start>
  void post(Line line, Done done, Start start) {
    const std::scoped_lock lock(mutex_);
    if (stopping_.load()) return;
    Posted& posted = lines_[line].emplace_back(Posted{.done = std::move(done)});
    posted.ok = start(&posted.request) == MPI_SUCCESS;
    last_event_ = detail::Clock::now();
    posted_.notify_one();
  }

  void poll() {
    using namespace std::chrono_literals;
    for (std::unique_lock lock(mutex_); !stopping_.load();) {
      std::vector<Posted> finished;
      bool under_way = false;
      for (auto& [line, queue] : lines_) {
        for (int done = 1; done != 0 && !queue.empty();) {
          Posted& first = queue.front();
          first.ok = first.ok && MPI_Test(&first.request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS;
          if (first.ok && done == 0) break;
          done = 1;
          finished.push_back(std::move(first));
          queue.pop_front();
        }
        under_way |= !queue.empty() && (std::get<0>(line) || std::get<2>(line) > 0);
      }
      if (!finished.empty()) last_event_ = detail::Clock::now();
      const detail::Duration idle = detail::Clock::now() - last_event_;
      if (idle > 200us)
        posted_.wait_for(lock, std::min<detail::Duration>(idle / 8, under_way ? 200us : 5ms));
      lock.unlock();
      for (const Posted& posted : finished) posted.done(posted.ok);
      std::this_thread::yield();
      lock.lock();
    }
  }

  // MPI may go on using the memory of a request that it has not cancelled, so that is never freed.
  // Nor is the communicator: one that reused its context would get the frames of later ranks.
  void withdraw() {
    if (farewell_) farewell_();
    stopping_.store(true);
    thread_.join();
    const std::scoped_lock lock(mutex_);
    for (auto& [line, queue] : lines_) {
      for (Posted& posted : queue) {
        int done = posted.ok ? 0 : 1;
        if (done == 0 && !std::get<0>(line)) MPI_Cancel(&posted.request);
        if (done == 0) MPI_Test(&posted.request, &done, MPI_STATUS_IGNORE);
        if (done != 0) continue;
        MPI_Request_free(&posted.request);
        new Done(std::move(posted.done));
      }
    }
    lines_.clear();
  }

  MPI_Comm communicator_ = MPI_COMM_NULL;
  int key_ = MPI_KEYVAL_INVALID;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::map<Line, std::deque<Posted>> lines_;
  detail::Clock::time_point last_event_;
  std::function<void()> farewell_;
  std::thread thread_;
};

}  // namespace

Group group_from_mpi(MPI_Comm communicator, const GroupOptions& options) {
  int level = 0;
  MPI_Initialized(&level);
  if (level != 0) MPI_Query_thread(&level);
  if (level != MPI_THREAD_MULTIPLE)
    detail::reject("group_from_mpi: call MPI_Init_thread with MPI_THREAD_MULTIPLE first");
  if (communicator == MPI_COMM_NULL)
    detail::reject("group_from_mpi: the communicator is MPI_COMM_NULL");
  detail::Setup setup = {.options = options, .connect = [&](const std::string&) {
                           return std::make_unique<MpiEngine>(communicator);
                         }};
  MPI_Comm_rank(communicator, &setup.rank);
  MPI_Comm_size(communicator, &setup.size);
  // Messages use the ranks of MPI_COMM_WORLD, as mpirun does.
  std::array<MPI_Group, 2> groups{};
  MPI_Comm_group(communicator, groups.data());
  MPI_Comm_group(MPI_COMM_WORLD, &groups[1]);
  const std::vector<int> ranks = detail::iota(setup.size);
  setup.global_ranks = ranks;
  MPI_Group_translate_ranks(groups[0], setup.size, ranks.data(), groups[1],
                            setup.global_ranks.data());
  if (std::ranges::count(setup.global_ranks, MPI_UNDEFINED) > 0) setup.global_ranks = ranks;
  for (MPI_Group& group : groups) MPI_Group_free(&group);
  return detail::GroupAccess::wrap(detail::join(std::move(setup)));
}

}  // namespace stretto
