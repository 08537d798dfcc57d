#include "transport/net/frame_engine.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <mutex>
#include <utility>
#include <vector>

#include "base/numbers.h"
#include "transport/net/buffer_pool.h"

namespace stretto::detail {
namespace {

// Receives for a few frames of one fixed size are always posted to each peer, so a frame leaves at
// once, a lost connection shows at once, and no mistake of the program's can give the library a
// wrong size. A frame starts with a NetHeader, and a payload is copied into one frame, or several
// in a row. A transfer between the program's own buffers would save those copies, but MPI could not
// cancel it, and Gloo's clear to send would queue behind the data that goes the other way, which
// halves the rate of a busy link.
class FrameEngine final : public NetEngine {
 public:
  FrameEngine(std::unique_ptr<TwoSided> library, int rank, int size)
      : rank_(rank),
        // The news that a receive has been posted queues behind whatever else its rank is sending,
        // so a link stays busy only if enough are posted ahead.
        frames_posted_(std::clamp(256 / size, 4, 32)),
        frame_bytes_(std::clamp(kAllFramesBytes / frames_posted_ / std::max(size - 1, 1), kKiB,
                                kLargestFrameBytes)),
        peers_(size),
        library_(std::move(library)) {}

  Traits traits() const override {
    return {.chunk_bytes = kLargestFrameBytes,
            .copied_bytes = std::numeric_limits<std::size_t>::max()};
  }

  void start(Listener& listener) override {
    listener_ = &listener;
    library_->start();
    for (int frame = 0; frame < frames_posted_; ++frame) {
      for (int from = 0; from < std::ssize(peers_); ++from) {
        if (from != rank_) post_frame(from, NetBuffer(sizeof(NetHeader) + frame_bytes_));
      }
    }
  }

  void send(int peer, const NetHeader& header, const NetBuffer& payload, Done done) override {
    // All frames are made first, so that running out of memory cannot leave half a message sent.
    std::vector<NetBuffer> frames;
    for (std::size_t at = 0; frames.empty() || at < payload.bytes(); at += frame_bytes_) {
      const std::size_t bytes = std::min(payload.bytes() - at, frame_bytes_);
      const NetBuffer& frame = frames.emplace_back(pool_.allocate(sizeof header + bytes));
      frame.put(0, &header, sizeof header);
      frame.put(sizeof header, payload.data() + at, bytes);
    }

    Peer& receiver = peers_[peer];
    const std::scoped_lock lock(receiver.sending);
    // A small frame whose receive is posted is written at once. Waiting for the library's thread to
    // say so would cost the caller two context switches.
    const bool leaves_at_once = frames.size() == 1 && header.bytes <= kSmallBytes &&
                                receiver.unfinished_sends.load() < frames_posted_ / 2;
    for (const NetBuffer& frame : frames) {
      const Done report = &frame == &frames.back() && !leaves_at_once ? done : nullptr;
      ++receiver.unfinished_sends;
      library_->send(peer, {frame.data(), frame.bytes()}, [&receiver, frame, report](bool ok) {
        if (ok) --receiver.unfinished_sends;
        if (report) report(ok);
      });
    }
    if (leaves_at_once && done) done(true);
  }

  void disconnect(int peer) override { lose(peer); }

  void stop() override { library_->stop(); }
  bool stopped() const override { return library_->stopped(); }
  void before_finalize(const std::function<void()>& callback) override {
    library_->before_finalize(callback);
  }

 private:
  static constexpr std::size_t kSmallBytes = 20 * kKiB;
  static constexpr std::size_t kAllFramesBytes = 16 * kMiB;
  static constexpr std::size_t kLargestFrameBytes = 256 * kKiB;

  struct Peer {
    std::atomic<int> unfinished_sends = 0;  // A failed one counts for ever.
    std::mutex sending;                     // Keeps the frames of one message together.
    std::mutex receiving;                   // Guards the rest.
    bool is_lost = false;
    Listener::Destination partial;  // For the message whose frames are arriving.
    std::size_t partial_bytes = 0;
  };

  void post_frame(int from, const NetBuffer& frame) {
    library_->receive(from, {frame.data(), frame.bytes()}, [this, from, frame](bool ok) {
      try {
        if (ok && on_frame(from, frame)) return post_frame(from, frame);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
        // Without the memory for a message, the connection is as good as lost.
      }
      lose(from);
    });
  }

  // Returns false if the peer has been given up.
  bool on_frame(int from, const NetBuffer& frame) {
    const auto header = frame.head<NetHeader>();
    Peer& peer = peers_[from];
    std::unique_lock lock(peer.receiving);
    if (peer.is_lost) return false;
    if (peer.partial_bytes == 0) peer.partial = listener_->on_header(header);
    const NetBuffer buffer = peer.partial.buffer;
    const std::size_t bytes = std::min(buffer.bytes() - peer.partial_bytes, frame_bytes_);
    buffer.put(peer.partial_bytes, frame.data() + sizeof header, bytes);
    peer.partial_bytes += bytes;
    if (peer.partial_bytes < buffer.bytes()) return true;
    peer.partial_bytes = 0;
    const Listener::Destination whole = std::exchange(peer.partial, {});
    lock.unlock();
    whole.done(true);
    return true;
  }

  void lose(int from) {
    Peer& peer = peers_[from];
    std::unique_lock lock(peer.receiving);
    peer.is_lost = true;
    const Listener::Destination cut_short = std::exchange(peer.partial, {});
    lock.unlock();
    if (cut_short.done) cut_short.done(false);
    listener_->on_lost(from);
  }

  int rank_;
  int frames_posted_;
  std::size_t frame_bytes_;  // The payload that fits in a frame.
  Listener* listener_ = nullptr;
  BufferPool pool_;
  std::vector<Peer> peers_;
  std::unique_ptr<TwoSided> library_;  // Last, so that its threads end first.
};

}  // namespace

std::unique_ptr<NetEngine> make_frame_engine(std::unique_ptr<TwoSided> library, int rank,
                                             int size) {
  return std::make_unique<FrameEngine>(std::move(library), rank, size);
}

}  // namespace stretto::detail
