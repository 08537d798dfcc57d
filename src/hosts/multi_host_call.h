#pragma once

#include "hosts/coroutine.h"
#include "hosts/multi_host_group.h"

namespace stretto::detail {

// A call across hosts, written as a Coroutine. It runs that, and tells who is to blame when it is
// stuck.
class MultiHostCall : public StateMachine {
 public:
  static constexpr int kNobodyInParticular = -2;

  explicit MultiHostCall(MultiHostGroup& group) : group(group) {}

  Progress advance() final;
  Progress inspect(Interest interest) override;
  Error give_up(const Error& cause) override;
  bool group_failed() const final { return group.members.failed(); }

  // For the coroutine. It must await each Suspend at once.
  void send(int to, const MatchKey& key, const NetBuffer& buffer) {
    group.send(to, key, buffer, outbox_);
  }
  Suspend receive(int from, const MatchKey& key, NetBuffer& into);
  Suspend until_unsent(std::size_t most);
  // `awaited` is a rank, kAnySource, or kNobodyInParticular.
  Suspend until(int awaited, std::function<Progress()> poll);
  bool has_lost_a_message() const { return outbox_->lost.load(); }

  MultiHostGroup& group;

 protected:
  virtual Coroutine run() = 0;
  // `group "dp", call 412`
  virtual std::string where() const = 0;
  // Those that it cannot go on without.
  virtual std::vector<int> missing() const;

  std::string describe_call() const;
  Error loss_of(const std::vector<int>& ranks) const;

  const Call* call_ = nullptr;
  // For a collective: all ranks take part, and have arrived once their line has this many calls.
  const MultiHostGroup::Line* line_ = nullptr;

 private:
  struct RollCall {
    std::uint64_t number;
    Clock::time_point deadline;
    std::map<int, std::optional<NetBuffer>> answers;
  };

  void check_lost(const std::vector<int>& gone);
  void check_time();
  std::string story(const RollCall& roll_call) const;

  std::shared_ptr<Outbox> outbox_ = std::make_shared<Outbox>();
  std::coroutine_handle<> paused_;
  std::function<Progress()> poll_;
  int awaited_ = kNobodyInParticular;

  std::optional<Clock::time_point> since_;
  std::optional<Clock::time_point> bereft_since_;  // With no progress, and a rank gone.
  bool warned_ = false;
  std::optional<RollCall> roll_call_;
  Coroutine coroutine_;
};

}  // namespace stretto::detail
