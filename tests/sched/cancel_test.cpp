#include <atomic>
#include <latch>

#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::Progress;

class ScriptedCall final : public detail::StateMachine {
 public:
  ScriptedCall(std::function<bool()> is_done, std::function<void()> on_give_up)
      : is_done_(std::move(is_done)), on_give_up_(std::move(on_give_up)) {}

  Progress advance() override { return is_done_() ? Progress::kDone : Progress::kBlocked; }
  Error give_up(const Error& cause) override {
    on_give_up_();
    return cause;
  }

 private:
  std::function<bool()> is_done_;
  std::function<void()> on_give_up_;
};

TEST(Cancelling, AQueuedCallLetsNoLaterOneStartUntilItHasGivenUp) {
  detail::Runtime runtime;
  const auto queue = std::make_shared<detail::TaskQueue>();
  const auto submit = [&](std::function<bool()> is_done, std::function<void()> on_give_up = {}) {
    return runtime.scheduler().submit({.kind = detail::TaskKind::kCollective,
                                       .queue = queue,
                                       .state_machine = std::make_unique<ScriptedCall>(
                                           std::move(is_done), std::move(on_give_up))});
  };
  std::atomic<bool> is_giving_up = false;
  std::latch may_finish_giving_up(1);
  const auto first = submit([&] { return is_giving_up.load(); });
  const auto cancelled = submit([] { return true; },
                                [&] {
                                  is_giving_up = true;
                                  may_finish_giving_up.wait();
                                });
  const auto third = submit([] { return true; });
  runtime.scheduler().cancel(*cancelled, Error(ErrorKind::kAborted, "interrupted"));
  const std::jthread waiter([&] { error_of([&] { cancelled->wait(); }); });
  while (!is_giving_up) std::this_thread::yield();
  first->wait();
  EXPECT_THROW(third->wait(50ms), Error);
  may_finish_giving_up.count_down();
  EXPECT_NO_THROW(third->wait());
}

}  // namespace
}  // namespace stretto::test
