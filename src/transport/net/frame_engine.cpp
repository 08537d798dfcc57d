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
// wrong size. A frame starts with a NetHeader, and a small payload is copied in behind it.
//
// A large payload goes by rendezvous, in a transfer of its own from the sender's buffer to the
// receiver's. The receiver posts that transfer when it has read the header, so both ends post them
// in the order of the frames. A library that cannot disconnect could never give such a buffer back,
// so there a large payload is copied too, into several frames in a row.
class FrameEngine final : public NetEngine {
 public:
  FrameEngine(std::unique_ptr<TwoSided> library, int rank, int size)
      : rank_(rank),
        frames_posted_(std::clamp(256 / size, 4, 16)),
        frame_bytes_(std::clamp(kAllFramesBytes / frames_posted_ / std::max(size - 1, 1), kKiB,
                                kLargestFrameBytes)),
        peers_(size),
        library_(std::move(library)) {}

  Traits traits() const override {
    if (library_->can_disconnect()) return {.chunk_bytes = kMiB, .copied_bytes = frame_bytes_};
    return {.chunk_bytes = 256 * kKiB, .copied_bytes = std::numeric_limits<std::size_t>::max()};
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

  void send(int to, const NetHeader& header, const NetBuffer& payload, Done done) override {
    Peer& peer = peers_[to];
    if (peer.has_partial_send) {
      if (done) done(false);
      return;
    }
    const bool is_rendezvous = goes_by_rendezvous(header);
    const std::vector<NetBuffer> frames =
        make_frames(header, is_rendezvous ? NetBuffer() : payload);
    // With few sends outstanding, the peer very likely has a receive posted, and the library then
    // writes a small frame at once. Waiting for it to say so would cost two context switches.
    const bool completes_early = !is_rendezvous && frames.size() == 1 &&
                                 header.bytes <= kSmallBytes &&
                                 peer.unfinished_sends.load() < frames_posted_ / 2;
    try {
      for (const NetBuffer& frame : frames) {
        const bool ends_message = !is_rendezvous && &frame == &frames.back();
        post_send(to, Tag::kFrame, frame, ends_message && !completes_early ? done : nullptr);
      }
      if (is_rendezvous) post_send(to, Tag::kPayload, payload, done);
    } catch (const std::exception&) {
      // The peer would take the next message for the rest of this one.
      peer.has_partial_send = true;
      library_->disconnect(to);
      throw;
    }
    if (completes_early && done) done(true);
  }

  void disconnect(int peer) override {
    library_->disconnect(peer);
    lose(peer);
  }

  void stop() override { library_->stop(); }
  bool stopped() const override { return library_->stopped(); }
  void before_finalize(const std::function<void()>& callback) override {
    library_->before_finalize(callback);
  }

 private:
  using Tag = TwoSided::Tag;
  using Completion = TwoSided::Completion;

  static constexpr std::size_t kSmallBytes = 20 * kKiB;
  static constexpr std::size_t kAllFramesBytes = 8 * kMiB;
  static constexpr std::size_t kLargestFrameBytes = 512 * kKiB;

  struct Peer {
    std::atomic<int> unfinished_sends = 0;  // A failed one counts for ever.
    bool has_partial_send = false;          // Only the thread that sends uses it.
    std::vector<NetBuffer> read_frames;     // Only the thread that reports frames uses them.
    std::mutex receiving;                   // Guards the rest.
    bool is_lost = false;
    Listener::Destination partial;  // For the message whose frames are arriving.
    std::size_t partial_bytes = 0;
  };

  bool goes_by_rendezvous(const NetHeader& header) const {
    return header.bytes > traits().copied_bytes;
  }
  // How many completions of sends, or reposted receives, share one wake-up of a thread.
  int batch_size() const { return frames_posted_ / 4; }

  std::vector<NetBuffer> make_frames(const NetHeader& header, const NetBuffer& payload) const {
    std::vector<NetBuffer> frames;
    for (std::size_t at = 0; frames.empty() || at < payload.bytes(); at += frame_bytes_) {
      const std::size_t bytes = std::min(payload.bytes() - at, frame_bytes_);
      const NetBuffer& frame = frames.emplace_back(pool_.allocate(sizeof header + bytes));
      frame.put(0, &header, sizeof header);
      frame.put(sizeof header, payload.data() + at, bytes);
    }
    return frames;
  }

  void post_send(int to, Tag tag, const NetBuffer& buffer, const Done& done) {
    std::atomic<int>& unfinished = peers_[to].unfinished_sends;
    const bool completes_batch = ++unfinished >= batch_size();
    library_->send(to, tag, {buffer.data(), buffer.bytes()},
                   done || completes_batch ? Completion::kImmediate : Completion::kDeferred,
                   [&unfinished, buffer, done](bool ok) {
                     if (ok) --unfinished;
                     if (done) done(ok);
                   });
  }

  void post_frame(int from, const NetBuffer& frame) {
    const auto on_received = [this, from, frame](bool ok) {
      try {
        if (ok && on_frame(from, frame)) return recycle(from, frame);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
        // Without the memory for a message, the connection is as good as lost.
      }
      lose(from);
    };
    library_->receive(from, Tag::kFrame, {frame.data(), frame.bytes()}, on_received);
  }

  // Receives are reposted in batches, because Gloo tells the sender about each one, which wakes a
  // thread there.
  void recycle(int from, const NetBuffer& frame) {
    std::vector<NetBuffer>& frames = peers_[from].read_frames;
    frames.push_back(frame);
    if (std::ssize(frames) < batch_size()) return;
    for (const NetBuffer& read : frames) post_frame(from, read);
    frames.clear();
  }

  // Returns false if the peer has been given up.
  bool on_frame(int from, const NetBuffer& frame) {
    const auto header = frame.head<NetHeader>();
    Peer& peer = peers_[from];
    std::unique_lock lock(peer.receiving);
    if (peer.is_lost) return false;
    if (peer.partial_bytes == 0) peer.partial = listener_->on_header(header);
    const NetBuffer buffer = peer.partial.buffer;
    if (goes_by_rendezvous(header)) {
      library_->receive(from, Tag::kPayload, {buffer.data(), buffer.bytes()},
                        [buffer, done = peer.partial.done](bool ok) { done(ok); });
      peer.partial = {};
      return true;
    }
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
