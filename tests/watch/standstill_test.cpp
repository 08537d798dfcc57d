// What the watcher concludes from lists of calls, among them those that only a GPU would give.
#include "watch/standstill.h"

#include "support/testing.h"

namespace stretto::test {
namespace {

namespace watch = detail::watch;
using detail::Op;
using detail::ThreadState;
using watch::CallState;

constexpr watch::ChannelKey kFirstGroup = 1;
constexpr watch::ChannelKey kSecondGroup = 3;

// Two groups of the same ranks on a backend such as NCCL.
class GpuJob {
 public:
  explicit GpuJob(int size) {
    for (const watch::ChannelKey key : {kFirstGroup, kSecondGroup}) {
      channels_[key] = {.name = cat(key),
                        .ranks = detail::iota(size),
                        .timeout = 10min,
                        .is_stream_ordered = true};
    }
    for (int rank = 0; rank < size; ++rank) lists_[rank] = {};
  }

  // An unobserved call is a blocking one, and a running one is asynchronous.
  watch::CallView& issue(int rank, watch::ChannelKey key, CallState state, Op op = Op::kAllReduce) {
    watch::CallList& list = lists_[rank];
    const std::uint64_t number = ++list.progress.channels[key].issued;
    list.sites[0] = {};
    return list.calls.emplace_back(watch::CallView{.channel = key,
                                                   .number = number,
                                                   .shown_number = number,
                                                   .signature = {op},
                                                   .count = 8,
                                                   .terms = {},
                                                   .age = 10s,
                                                   .order = list.calls.size() + 1,
                                                   .awaited_after = list.calls.size() + 1,
                                                   .site = {},
                                                   .state = state,
                                                   .is_awaited = state == CallState::kUnobserved,
                                                   .is_on_device = true});
  }
  void issue_in_opposite_orders(CallState state, Op op = Op::kAllReduce) {
    for (const int rank : {0, 1}) {
      issue(rank, rank == 0 ? kFirstGroup : kSecondGroup, state, op);
      issue(rank, rank == 0 ? kSecondGroup : kFirstGroup, state, op);
    }
  }

  void put_on_gloo(watch::ChannelKey key) { channels_[key].is_stream_ordered = false; }
  watch::RankProgress& progress(int rank) { return lists_[rank].progress; }
  std::vector<watch::CallView>& calls(int rank) { return lists_[rank].calls; }

  bool is_deadlocked(ThreadState least = ThreadState::kBlocked) {
    watch::ProgressByRank progress;
    for (const auto& [rank, list] : lists_) progress[rank] = list.progress;
    return !only_stuck(watch::Standstill(channels_, progress, lists_).waits(2s, least)).empty();
  }

 private:
  watch::Channels channels_;
  std::map<int, watch::CallList> lists_;
};

TEST(Standstill, FindsBlockingCallsInOppositeOrdersOnOneStreamFromTheOrderAlone) {
  GpuJob job(2);
  for (int step = 0; step < 100; ++step) {
    for (const int rank : {0, 1})
      job.issue(rank, step % 2 == 0 ? kFirstGroup : kSecondGroup, CallState::kUnobserved);
  }
  EXPECT_FALSE(job.is_deadlocked(ThreadState::kRunning));
  job.issue_in_opposite_orders(CallState::kUnobserved);
  EXPECT_TRUE(job.is_deadlocked());
  job.calls(1).back().stream = 7;
  EXPECT_FALSE(job.is_deadlocked(ThreadState::kRunning));
}

TEST(Standstill, LetsUnobservedBroadcastsGetByOnBuffering) {
  GpuJob job(2);
  job.issue_in_opposite_orders(CallState::kUnobserved, Op::kBroadcast);
  EXPECT_FALSE(job.is_deadlocked(ThreadState::kRunning));
}

TEST(Standstill, FindsAsynchronousCallsInOppositeOrdersOnlyWhileNothingEnds) {
  GpuJob job(2);
  job.issue_in_opposite_orders(CallState::kRunning);
  EXPECT_TRUE(job.is_deadlocked(ThreadState::kUnclear));
  EXPECT_FALSE(job.is_deadlocked()) << "they may be queued behind long kernels";
  for (const int rank : {0, 1}) {
    for (watch::CallView& call : job.calls(rank)) call.age = 2min;
  }
  EXPECT_TRUE(job.is_deadlocked());
  job.progress(1).since_last_end = 1s;
  EXPECT_FALSE(job.is_deadlocked(ThreadState::kRunning));
}

TEST(Standstill, LetsAWaitHoldUpOnlyTheCallsThatAreIssuedAfterIt) {
  for (const std::uint64_t awaited_after : {1, 2}) {
    GpuJob job(2);
    job.issue_in_opposite_orders(CallState::kRunning);
    for (const int rank : {0, 1}) {
      job.calls(rank)[0].is_awaited = true;
      job.calls(rank)[0].awaited_after = awaited_after;
    }
    EXPECT_EQ(job.is_deadlocked(), awaited_after == 1);
  }
}

TEST(Standstill, IsUnsureOfSendsThatMayEndInBuffers) {
  GpuJob job(2);
  job.issue_in_opposite_orders(CallState::kRunning, Op::kRecv);
  for (const int rank : {0, 1}) job.calls(rank)[0].is_awaited = true;
  EXPECT_TRUE(job.is_deadlocked());
  for (const int rank : {0, 1}) job.calls(rank)[0].signature.op = Op::kSend;
  EXPECT_FALSE(job.is_deadlocked());
  EXPECT_TRUE(job.is_deadlocked(ThreadState::kUnclear));
}

TEST(Standstill, SeesNoOrderWithinABatch) {
  GpuJob job(2);
  job.issue_in_opposite_orders(CallState::kRunning);
  for (const int rank : {0, 1}) {
    for (watch::CallView& call : job.calls(rank)) call.batch = 1;
  }
  EXPECT_FALSE(job.is_deadlocked(ThreadState::kRunning));
}

TEST(Standstill, BlamesNoOrderForCallsThatAwaitASlowRank) {
  GpuJob job(3);
  job.issue_in_opposite_orders(CallState::kRunning);
  EXPECT_FALSE(job.is_deadlocked(ThreadState::kRunning));
}

TEST(Standstill, IsUnsureOfAGpuRankThatMayYetIssueTheAwaitedCall) {
  GpuJob job(2);
  job.issue(0, kFirstGroup, CallState::kRunning);
  job.issue(1, kSecondGroup, CallState::kRunning);
  EXPECT_TRUE(job.is_deadlocked(ThreadState::kUnclear));
  EXPECT_FALSE(job.is_deadlocked());
}

TEST(Standstill, TakesNoBlockedStreamForABlockedThread) {
  GpuJob job(2);
  job.put_on_gloo(kSecondGroup);
  job.issue(0, kFirstGroup, CallState::kUnobserved);
  job.issue(1, kSecondGroup, CallState::kRunning).is_awaited = true;
  for (const int rank : {0, 1}) job.progress(rank).threads = ThreadState::kBlocked;
  EXPECT_TRUE(job.is_deadlocked());
  job.progress(0).waits_only_on_stream = true;
  EXPECT_FALSE(job.is_deadlocked());
}

TEST(Standstill, IgnoresAGroupWhoseRanksHaveCapturedDifferentCalls) {
  GpuJob job(2);
  job.issue_in_opposite_orders(CallState::kRunning);
  job.progress(0).channels[kFirstGroup].captured = 1;
  EXPECT_FALSE(job.is_deadlocked(ThreadState::kRunning));
}

}  // namespace
}  // namespace stretto::test
