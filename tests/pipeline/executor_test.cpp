#include "pipeline/executor.h"

#include <condition_variable>
#include <set>

#include "pipeline/random_schedule.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

namespace pp = detail::pipeline;

// A send ends only when it meets its receive. `in_order` adds the rules of NCCL on a GPU: no tags,
// one transfer at a time between two ranks, whatever its direction, and, at worst, a rank that can
// do nothing more until the transfer that it has started has ended.
class FakeNetwork {
 public:
  struct Transfer {
    int tag = 0;
    bool sends = false;
    pp::Payload payload;
    bool done = false;
  };

  explicit FakeNetwork(bool in_order) : in_order_(in_order) {}

  pp::Payload start(int rank, int peer, Transfer transfer) {
    std::unique_lock lock(mutex_);
    const int queue = in_order_ ? 0 : transfer.tag;
    auto& own = pending_[{rank, peer, queue}];
    auto& other = pending_[{peer, rank, queue}];
    auto started = own.emplace_back(std::make_shared<Transfer>(std::move(transfer)));
    while (!own.empty() && !other.empty() && own.front()->sends != other.front()->sends) {
      std::swap(own.front()->payload, other.front()->payload);
      own.front()->done = other.front()->done = true;
      own.pop_front();
      other.pop_front();
    }
    changed_.notify_all();
    if (in_order_) changed_.wait(lock, [&] { return started->done; });
    return started;
  }

  pp::Payload finish(const pp::Payload& payload) {
    const auto transfer = std::static_pointer_cast<Transfer>(payload);
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return transfer->done; });
    return transfer->payload;
  }

 private:
  bool in_order_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::array<int, 3>, std::deque<std::shared_ptr<Transfer>>> pending_;
};

// Each result is the name of the action that should receive it.
struct FakeRank final : pp::StageRunner, pp::StageComm {
  FakeRank(FakeNetwork& network, const pp::Schedule& schedule, int rank, std::string failing)
      : network(network), schedule(schedule), rank(rank), failing(std::move(failing)) {}

  pp::Payload compute(const pp::Action& action, pp::Payload input) override {
    EXPECT_EQ(input != nullptr, schedule.sender_of(action).rank >= 0);
    EXPECT_TRUE(!input || *std::static_pointer_cast<std::string>(input) == name_of(action));
    EXPECT_EQ(reductions.count(action.stage), 0U) << "after its stage's reduction";
    if (name_of(action) == failing) return nullptr;
    ++computed;
    const pp::Position receiver = schedule.receiver_of(action);
    return std::make_shared<std::string>(receiver.rank >= 0 ? name_of(schedule[receiver]) : "");
  }
  void after_forwards(bool /*failed*/) override { ++losses; }
  void after_backwards(int stage, bool /*failed*/) override { reductions.insert(stage); }

  pp::Payload start_send(int peer, int tag, pp::Payload payload) override {
    ++unfinished;
    return network.start(rank, peer, {tag, true, std::move(payload)});
  }
  pp::Payload start_receive(int peer, int tag) override {
    ++unfinished;
    return network.start(rank, peer, {tag, false, nullptr});
  }
  void finish_send(pp::Payload transfer) override { finish_receive(std::move(transfer)); }
  pp::Payload finish_receive(pp::Payload transfer) override {
    --unfinished;
    return network.finish(transfer);
  }

  FakeNetwork& network;
  const pp::Schedule& schedule;
  int rank;
  std::string failing;
  std::multiset<int> reductions;
  int computed = 0;
  int losses = 0;
  int unfinished = 0;
};

void check_rank(FakeRank fake, bool in_order, bool forward_only) {
  const pp::Schedule& schedule = fake.schedule;
  const pp::Row& row = schedule.rows()[fake.rank];
  const std::vector<int> stages = schedule.stages_of(fake.rank);
  const bool fine = pp::Executor(schedule, fake.rank, in_order).run(fake, fake, forward_only);
  const auto all = forward_only ? std::ssize(stages) * schedule.microbatches() : std::ssize(row);
  EXPECT_EQ(fine, fake.computed == all);
  EXPECT_TRUE(fine || !fake.failing.empty());
  EXPECT_EQ(fake.unfinished, 0);
  EXPECT_EQ(fake.losses, stages.back() == schedule.stages() - 1 ? 1 : 0);
  EXPECT_THAT(fake.reductions,
              testing::ElementsAreArray(forward_only ? std::vector<int>() : stages));
}

TEST(PipelineExecutor, RunsRandomSchedulesToTheEndEvenAfterAFailure) {
  std::mt19937 random(3);
  for (int round = 0; round < 600; ++round) {
    const pp::Schedule schedule(random_rows(random, 1 + static_cast<int>(random() % 4)));
    const bool in_order = round % 2 == 0;
    const bool forward_only = round % 5 == 0;
    const pp::Position victim = schedule.order()[random() % schedule.order().size()];
    const std::string failing = round % 3 == 0 ? name_of(schedule[victim]) : "";
    FakeNetwork network(in_order);
    std::vector<std::jthread> ranks;
    ranks.reserve(schedule.ranks());
    for (int rank = 0; rank < schedule.ranks(); ++rank) {
      ranks.emplace_back(
          [&, rank] { check_rank({network, schedule, rank, failing}, in_order, forward_only); });
    }
  }
}

}  // namespace
}  // namespace stretto::test
