#pragma once

#include "hosts/routine.h"
#include "hosts/spread.h"

namespace stretto::detail {

// A call across hosts, written as a Routine. It runs that, and tells who is to blame when it is
// stuck.
class SpreadOperation : public Operation {
 public:
  static constexpr int kNobodyInParticular = -2;

  explicit SpreadOperation(Spread& group) : group(group) {}

  Progress advance() final;
  Progress inspect(Interest interest) override;
  Error give_up(const Error& cause) override;
  bool refused() const final { return group.members.failed(); }

  // For the routine. It must await each Pause at once.
  void send(int to, const Topic& topic, const Parcel& parcel) {
    group.send(to, topic, parcel, outbox_);
  }
  Pause receive(int from, const Topic& topic, Parcel& into);
  Pause until_unsent(std::size_t most);
  // `awaited` is a rank, kAnySource, or kNobodyInParticular.
  Pause until(int awaited, std::function<Progress()> poll);
  bool has_lost_a_message() const { return outbox_->lost.load(); }

  Spread& group;

 protected:
  virtual Routine run() = 0;
  // `group "dp", call 412`
  virtual std::string where() const = 0;
  // Those that it cannot go on without.
  virtual std::vector<int> missing() const;

  std::string describe_call() const;
  Error loss_of(const std::vector<int>& ranks) const;

  const Call* call_ = nullptr;
  // For a collective: all ranks take part, and have arrived once their line has this many calls.
  const Spread::Line* line_ = nullptr;

 private:
  struct RollCall {
    std::uint64_t number;
    Clock::time_point deadline;
    std::map<int, std::optional<Parcel>> answers;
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
  Routine routine_;
};

}  // namespace stretto::detail
