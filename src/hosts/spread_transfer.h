#pragma once

#include "hosts/post.h"
#include "hosts/spread_operation.h"

namespace stretto::detail {

// A send or a receive in a group that spans hosts. Within a host it is that host's Transfer.
class SpreadTransfer final : public SpreadOperation {
 public:
  SpreadTransfer(Spread& group, Post& post, Job& job)
      : SpreadOperation(group), post_(post), job_(job) {}
  ~SpreadTransfer() override { post_.remove(wish_); }
  SpreadTransfer(const SpreadTransfer&) = delete;
  SpreadTransfer& operator=(const SpreadTransfer&) = delete;

  void wake_on_change(Sleepers who) override;
  Stall stall() override;
  Error give_up(const Error& cause) override;
  int source() const override { return source_; }

 private:
  Routine run() override;
  std::string where() const override;
  std::vector<int> missing() const override;
  Routine send_far();
  Routine receive_far();
  Progress poll_receive();

  Post& post_;
  Job& job_;
  std::uint64_t number_ = 0;
  int source_ = -1;
  Call local_call_;
  std::optional<Transfer> local_;
  Post::Wish wish_;
};

}  // namespace stretto::detail
