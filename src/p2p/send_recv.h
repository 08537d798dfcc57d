#pragma once

#include "group/supervised_call.h"
#include "p2p/matcher.h"

namespace stretto::detail {

// The state machine of one send or receive.
class SendRecv final : public SupervisedCall {
 public:
  // For a blocking call.
  SendRecv(Matcher& matcher, const Call& call)
      : SupervisedCall(matcher.group(), matcher.runtime().status()),
        matcher_(matcher),
        request_{.call = &call} {}
  // For an asynchronous call, whose sequence has exactly one Call.
  SendRecv(Matcher& matcher, CallSequence& calls)
      : SupervisedCall(matcher.group(), matcher.runtime().status()),
        matcher_(matcher),
        calls_(&calls) {}

  // Advances for as long as a short spin is enough for each step. Returns whether the call is done.
  bool run_eagerly();

  Progress advance() override;
  void wake_on_change(Sleepers who) override { matcher_.wake_on_change(who); }
  void offer_parking(Task& task) override { matcher_.park(request_, task); }
  Error give_up(const Error& cause) override;
  int source() const override { return request_.done && !request_.is_send() ? request_.peer : -1; }

 private:
  Awaiting awaiting() override;

  Matcher& matcher_;
  CallSequence* calls_ = nullptr;
  P2pRequest request_;
};

}  // namespace stretto::detail
