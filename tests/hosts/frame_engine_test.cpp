#include "transport/net/frame_engine.h"

#include <future>
#include <latch>
#include <set>

#include "support/testing.h"
#include "support/wires.h"

namespace stretto::test {
namespace {

using detail::NetBuffer;
using detail::NetEngine;
using detail::NetHeader;
using detail::TwoSided;
using Bytes = std::vector<std::byte>;

constexpr std::size_t kLargerThanAFrame = 1'300'000;

// Passes everything on to a wire, and notes what the engine asked for.
class Observed final : public TwoSided {
 public:
  Observed(std::unique_ptr<TwoSided> wire, bool can_disconnect)
      : can_disconnect_(can_disconnect), wire_(std::move(wire)) {}

  void start() override { wire_->start(); }
  void send(int peer, Tag tag, std::span<const std::byte> bytes, Completion completion,
            Done done) override {
    if (tag == Tag::kPayload && std::exchange(refuses_next_payload, false)) throw std::bad_alloc();
    note(bytes.data());
    last_completion = completion;
    wire_->send(peer, tag, bytes, completion, std::move(done));
  }
  void receive(int peer, Tag tag, std::span<std::byte> bytes, Done done) override {
    note(bytes.data());
    wire_->receive(peer, tag, bytes, std::move(done));
  }
  bool can_disconnect() const override { return can_disconnect_; }
  void disconnect(int peer) override { wire_->disconnect(peer); }
  void stop() override { wire_->stop(); }
  bool stopped() const override { return wire_->stopped(); }

  bool was_given(const Bytes& memory) {
    const std::scoped_lock lock(mutex_);
    return addresses_.contains(memory.data());
  }

  Completion last_completion = Completion::kDeferred;
  bool refuses_next_payload = false;

 private:
  void note(const std::byte* address) {
    const std::scoped_lock lock(mutex_);
    addresses_.insert(address);
  }

  bool can_disconnect_;
  std::mutex mutex_;
  std::set<const std::byte*> addresses_;
  std::unique_ptr<TwoSided> wire_;
};

// One of two ranks. Each payload lands in `received`, at the offset that its header names.
class End final : public NetEngine::Listener {
 public:
  End(Wires& wires, int rank, bool can_disconnect, std::size_t bytes = 0, int messages = 0)
      : received(bytes), arrivals(messages), rank_(rank) {
    auto observed = std::make_unique<Observed>(wires.connect("", rank), can_disconnect);
    library = observed.get();
    engine = detail::make_frame_engine(std::move(observed), rank, 2);
    engine->start(*this);
  }

  Destination on_header(const NetHeader& header) override {
    return {NetBuffer::borrowing(received.data() + header.offset, header.bytes), [this](bool ok) {
              if (ok) arrivals.count_down();
            }};
  }
  void on_lost(int /*peer*/) override {}
  bool has_sleepers() const override { return true; }

  std::future<bool> send(const Bytes& data, std::size_t offset, std::size_t bytes) const {
    const auto sent = std::make_shared<std::promise<bool>>();
    engine->send(1 - rank_, {.key = {}, .offset = offset, .bytes = bytes, .from = rank_},
                 NetBuffer::borrowing(data.data() + offset, bytes),
                 [sent](bool ok) { sent->set_value(ok); });
    return sent->get_future();
  }

  Bytes received;
  std::latch arrivals;
  Observed* library = nullptr;
  std::unique_ptr<NetEngine> engine;

 private:
  int rank_;
};

Bytes pattern(std::size_t bytes) {
  Bytes data(bytes);
  for (std::size_t i = 0; i < bytes; ++i) data[i] = static_cast<std::byte>(1 + i % 251);
  return data;
}

TEST(FrameEngine, OnlyALibraryThatCanDisconnectIsGivenTheUsersMemory) {
  const Bytes data = pattern(kLargerThanAFrame);
  for (const bool can_disconnect : {false, true}) {
    Wires wires;
    const End sender(wires, 0, can_disconnect);
    End receiver(wires, 1, can_disconnect, data.size(), 1);
    EXPECT_TRUE(sender.send(data, 0, data.size()).get());
    receiver.arrivals.wait();
    EXPECT_TRUE(receiver.received == data);
    EXPECT_EQ(sender.library->was_given(data), can_disconnect);
    EXPECT_EQ(receiver.library->was_given(receiver.received), can_disconnect);
  }
}

// There are more messages than posted frames, and their sizes lie on both sides of a frame's.
TEST(FrameEngine, SmallAndLargeMessagesInTurnReachTheirOffsets) {
  std::vector<std::size_t> sizes;
  for (int round = 0; round < 4; ++round)
    sizes.insert(sizes.end(), {1, 512 * 1024 + 1, 0, 512 * 1024, kLargerThanAFrame, 30'000});
  const Bytes data = pattern(std::reduce(sizes.begin(), sizes.end()));
  for (const bool can_disconnect : {false, true}) {
    Wires wires;
    const End sender(wires, 0, can_disconnect);
    End receiver(wires, 1, can_disconnect, data.size(), static_cast<int>(sizes.size()));
    std::vector<std::future<bool>> sends;
    for (std::size_t offset = 0; const std::size_t bytes : sizes) {
      sends.push_back(sender.send(data, offset, bytes));
      offset += bytes;
    }
    for (std::future<bool>& sent : sends) EXPECT_TRUE(sent.get());
    receiver.arrivals.wait();
    EXPECT_TRUE(receiver.received == data);
  }
}

TEST(FrameEngine, DisconnectingGivesBackAPayloadThatCannotLeave) {
  const Bytes data = pattern(kLargerThanAFrame);
  Wires wires;
  const End sender(wires, 0, true);
  const End receiver(wires, 1, true);
  wires.cut(0, 1);
  std::future<bool> sent = sender.send(data, 0, data.size());
  EXPECT_EQ(sender.library->last_completion, TwoSided::Completion::kImmediate);
  EXPECT_EQ(sent.wait_for(20ms), std::future_status::timeout);
  sender.engine->disconnect(1);
  EXPECT_FALSE(sent.get());
}

TEST(FrameEngine, APayloadThatCouldNotBePostedIsNotReplacedByTheNext) {
  const Bytes data = pattern(2 * kLargerThanAFrame);
  Wires wires;
  const End sender(wires, 0, true);
  const End receiver(wires, 1, true, data.size(), 1);
  sender.library->refuses_next_payload = true;
  EXPECT_THROW(sender.send(data, 0, kLargerThanAFrame), std::bad_alloc);
  EXPECT_FALSE(sender.send(data, kLargerThanAFrame, kLargerThanAFrame).get());
  EXPECT_TRUE(receiver.received == Bytes(data.size()));
}

}  // namespace
}  // namespace stretto::test
