#pragma once

#include "collectives/matcher.h"
#include "collectives/supervised_call.h"

namespace stretto::detail {

// One send or receive, as something that can be waited for.
class SendRecv final : public SupervisedCall {
 public:
  SendRecv(Matcher& matcher, const Call& call)
      : SupervisedCall(matcher.members()), matcher_(matcher), request_{.call = &call} {}
  SendRecv(Matcher& matcher, CallSequence& call_sequence)
      : SupervisedCall(matcher.members()), matcher_(matcher), call_sequence_(&call_sequence) {}

  // As Collective::run_eagerly.
  bool run_eagerly();

  bool withdraw() { return matcher_.withdraw(request_); }

  Progress advance() override;
  void wake_on_change(Sleepers who) override { members().own().mail.set(who); }
  Error give_up(const Error& cause) override;
  // That of a receive from any source is kAnySource until it has matched.
  int peer() const { return matcher_.read(request_).peer; }
  int source() const override {
    return request_.done && request_.call->signature.op == Op::kRecv ? request_.peer : -1;
  }

 private:
  Awaiting situation() override;

  Matcher& matcher_;
  CallSequence* call_sequence_ = nullptr;
  P2pRequest request_;
};

}  // namespace stretto::detail
