#include "transport/net/network.h"

#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::MatchKey;

// An engine that sends nothing. The test plays the messages that arrive.
class SilentEngine final : public detail::NetEngine {
 public:
  Traits traits() const override { return {}; }
  void start(Listener& listener) override { listener_ = &listener; }
  void send(int /*peer*/, const detail::NetHeader& /*header*/, const detail::NetBuffer& /*payload*/,
            Done /*done*/) override {}
  void disconnect(int /*peer*/) override {}
  void stop() override {}
  bool stopped() const override { return true; }

  // Returns the function that completes the message.
  Done begin_message(const MatchKey& key) {
    return listener_->on_header({.key = key, .number = messages_++, .from = 1}).done;
  }

 private:
  Listener* listener_ = nullptr;
  std::uint64_t messages_ = 0;
};

TEST(Network, OnlyNewsOfAFailureOvertakesAPayload) {
  constexpr std::uint64_t kGroup = 1;
  detail::Doorbell bell;
  auto owned_engine = std::make_unique<SilentEngine>();
  SilentEngine& engine = *owned_engine;
  detail::Network network(bell, std::move(owned_engine), 0, 2);
  network.start();
  std::vector<std::uint64_t> channels;
  network.attach(
      kGroup, [&](const detail::NetMessage& message) { channels.push_back(message.key.channel); });

  const auto finish_payload = engine.begin_message({kGroup, MatchKey::kDataPacket});
  engine.begin_message({kGroup, MatchKey::kPacket})(true);
  engine.begin_message({kGroup, MatchKey::kFailureNews})(true);
  EXPECT_THAT(channels, ElementsAre(MatchKey::kFailureNews));
  finish_payload(true);
  EXPECT_THAT(channels,
              ElementsAre(MatchKey::kFailureNews, MatchKey::kDataPacket, MatchKey::kPacket));
}

}  // namespace
}  // namespace stretto::test
