#include "torch/gloo_engine.h"

#include <ATen/record_function.h>

#include <condition_variable>
#include <deque>
#include <map>

#include "base/system.h"
#include "torch/plan.h"
#include "torch/sockets.h"

namespace stretto::adapter {
namespace {

// A wait of Gloo's cannot be polled, and one that times out fails every connection. So each line of
// transfers has a thread that waits for them in turn, with no limit that could ever pass.
class GlooEngine final : public detail::NetEngine {
 public:
  explicit GlooEngine(const std::function<c10::intrusive_ptr<c10d::Backend>()>& connect)
      : sockets_([&] { gloo_ = connect(); }) {}

  ~GlooEngine() override { GlooEngine::stop(); }
  GlooEngine(const GlooEngine&) = delete;
  GlooEngine& operator=(const GlooEngine&) = delete;

  void send(int peer, int tag, std::span<const std::byte> bytes, Done done) override {
    post(true, peer, tag, {const_cast<std::byte*>(bytes.data()), bytes.size()}, std::move(done));
  }

  void receive(int peer, int tag, std::span<std::byte> bytes, Done done) override {
    post(false, peer, tag, bytes, std::move(done));
  }

  void stop() override {
    {
      const std::scoped_lock lock(mutex_);
      if (stopping_.exchange(true)) return;
    }
    for (auto& [name, line] : lines_) {
      {
        const std::scoped_lock lock(line.mutex);
        if (!line.posted.empty() && line.posted.front().work) line.posted.front().work->abort();
      }
      line.changed.notify_one();
    }
    for (auto& [name, line] : lines_) {
      if (line.thread.joinable()) line.thread.join();
    }
  }

  bool stopped() const override { return stopping_.load(); }

 private:
  struct Posted {
    Done done;
    c10::intrusive_ptr<c10d::Work> work = {};  // Null if it was refused. It goes before the memory.
  };

  struct Line {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<Posted> posted;
    std::thread thread;
  };

  void post(bool sends, int peer, int tag, std::span<std::byte> bytes, Done done) {
    const BareDispatch bare;
    const at::DisableRecordFunctionGuard unseen;
    std::vector<at::Tensor> tensors = {at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
    // Gloo counts its calls without a lock.
    const std::scoped_lock lock(mutex_);
    if (stopping_.load()) return;
    Line& line = lines_[{sends, peer, tag}];
    if (!line.thread.joinable())
      line.thread = detail::start_thread("stretto-gloo", [this, &line] { serve(line); });
    Posted posted = {std::move(done)};
    try {
      posted.work = sends ? gloo_->send(tensors, peer, tag) : gloo_->recv(tensors, peer, tag);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is reported in its turn.
    }
    {
      const std::scoped_lock line_lock(line.mutex);
      line.posted.push_back(std::move(posted));
    }
    line.changed.notify_one();
  }

  void serve(Line& line) const {
    for (std::unique_lock lock(line.mutex);; line.posted.pop_front()) {
      line.changed.wait(lock, [&] { return stopping_.load() || !line.posted.empty(); });
      if (stopping_.load()) return;
      const Posted& first = line.posted.front();
      lock.unlock();
      bool ok = false;
      try {
        ok = first.work && first.work->wait(std::chrono::years(20));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the connection is lost.
      }
      if (stopping_.load()) return;
      first.done(ok);
      lock.lock();
    }
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  ParentsSockets sockets_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::map<std::tuple<bool, int, int>, Line> lines_;
};

}  // namespace

std::unique_ptr<detail::NetEngine> gloo_engine(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& connect) {
  return std::make_unique<GlooEngine>(connect);
}

}  // namespace stretto::adapter
