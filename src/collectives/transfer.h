#pragma once

#include "collectives/group_operation.h"
#include "collectives/mailbox.h"

namespace stretto::detail {

// One send or receive, as something that can be waited for.
class Transfer final : public GroupOperation {
 public:
  Transfer(Mailbox& mailbox, const Call& call)
      : GroupOperation(mailbox.members()), mailbox_(mailbox), letter_{.call = &call} {}
  Transfer(Mailbox& mailbox, Job& job)
      : GroupOperation(mailbox.members()), mailbox_(mailbox), job_(&job) {}

  // As Collective::run_eagerly.
  bool run_eagerly();

  bool withdraw() { return mailbox_.withdraw(letter_); }

  Progress advance() override;
  void wake_on_change(Sleepers who) override { members().own().mail.set(who); }
  Error give_up(const Error& cause) override;
  // That of a receive from any source is kAnySource until it has matched.
  int peer() const { return mailbox_.read(letter_).peer; }
  int source() const override {
    return letter_.done && letter_.call->signature.op == Op::kRecv ? letter_.peer : -1;
  }

 private:
  Situation situation() override;

  Mailbox& mailbox_;
  Job* job_ = nullptr;
  Letter letter_;
};

}  // namespace stretto::detail
