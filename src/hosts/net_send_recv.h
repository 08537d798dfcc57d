#pragma once

#include "hosts/multi_host_call.h"
#include "hosts/net_matcher.h"

namespace stretto::detail {

// A send or a receive in a group that spans hosts. Within a host it is that host's SendRecv.
class NetSendRecv final : public MultiHostCall {
 public:
  NetSendRecv(MultiHostGroup& group, NetMatcher& post, CallSequence& call_sequence)
      : MultiHostCall(group), post_(post), call_sequence_(call_sequence) {}
  ~NetSendRecv() override { post_.remove(wish_); }
  NetSendRecv(const NetSendRecv&) = delete;
  NetSendRecv& operator=(const NetSendRecv&) = delete;

  void wake_on_change(Sleepers who) override;
  BlockedOn blocked_on() override;
  Error give_up(const Error& cause) override;
  int source() const override { return source_; }

 private:
  Coroutine run() override;
  std::string where() const override;
  std::vector<int> missing() const override;
  Coroutine send_far();
  Coroutine receive_far();
  Progress poll_receive();

  NetMatcher& post_;
  CallSequence& call_sequence_;
  std::uint64_t number_ = 0;
  int source_ = -1;
  Call local_call_;
  std::optional<SendRecv> local_;
  NetMatcher::PostedRecv wish_;
};

}  // namespace stretto::detail
