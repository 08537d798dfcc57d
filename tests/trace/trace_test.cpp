#include <fstream>
#include <thread>

#include "comm/group_access.h"
#include "support/processes.h"
#include "support/testing.h"
#include "trace/doctor.h"
#include "trace/loader.h"
#include "trace/replay.h"

namespace stretto::test {
namespace {

namespace tr = detail::trace;

// The files that a job of threads leaves, by rank.
std::vector<std::string> record_job(const World& world, const std::function<void(Rank&)>& body) {
  const ScratchFolder folder;
  const Setting trace("STRETTO_TRACE", folder.path().c_str());
  const Setting size("STRETTO_TRACE_MIB", "1");
  run_ranks(world, body);
  const auto run = std::filesystem::directory_iterator(folder.path())->path();
  std::vector<std::string> files;
  files.reserve(world.size);
  for (int rank = 0; rank < world.size; ++rank) {
    files.push_back(cat(std::ifstream(run / cat("rank-", rank, ".stretto")).rdbuf()));
  }
  return files;
}

tr::Trace load_files(const std::vector<std::string>& files) {
  tr::Loader loader(false);
  for (const std::string_view file : files) {
    const auto read = [&](std::uint64_t offset, std::span<char> into) {
      return file.copy(into.data(), into.size(), std::min<std::size_t>(offset, file.size()));
    };
    loader.add({"file", read});
  }
  return loader.trace();
}

std::vector<std::string> findings_in(const std::vector<std::string>& files) {
  std::vector<std::string> texts;
  for (const tr::Finding& finding : tr::diagnose(load_files(files)).findings)
    texts.push_back(finding.text);
  return texts;
}

TEST(Record, HasEveryCallWithItsParametersAndTimes) {
  const auto files = record_job({}, [](Rank& rank) {
    Floats data(6);
    Floats other(rank.rank == 0 ? 2 : 10);
    rank.group.all_reduce(data, data, ReduceOp::kMax);
    const Stream::Scope scope{Stream("side")};
    const std::vector<std::size_t> send_counts = {1, 5};
    const std::vector<std::size_t> recv_counts(2, other.size() / 2);
    rank.group.all_to_all(data, send_counts, other, recv_counts, async()).wait();
    if (rank.rank == 0) {
      rank.group.send(data, 1, 7);
    } else {
      rank.group.recv(data, kAnySource, 7);
    }
  });
  const tr::Trace trace = load_files(files);
  const tr::RankTrace& rank = trace.ranks.at(1);
  std::vector<std::string> calls;
  for (const tr::Entry& entry : rank.calls) {
    calls.push_back(
        cat(trace.name_of(entry.channel), " ", entry.number, " ", trace.describe(entry)));
    EXPECT_TRUE(entry.issued <= entry.started && entry.started <= entry.finished &&
                entry.issued <= entry.waited);
  }
  EXPECT_THAT(
      calls,
      ElementsAre("group \"world\" 1 all_reduce(float32[6], max)",
                  "group \"world\", stream \"side\" 1 all_to_all(float32[3])",
                  "group \"world\", stream \"side\" 1 recv(float32[6], from rank 0, tag 7)"));
  EXPECT_THAT(rank.details_of(rank.calls[1]).in_splits, ElementsAre(1, 5));
  EXPECT_THAT(findings_in(files), ElementsAre());
}

TEST(Record, ThreadsLoseNoCall) {
  const auto files = record_job({}, [](Rank& rank) {
    std::vector<std::jthread> threads;
    threads.reserve(3);
    for (int t = 0; t < 3; ++t) {
      threads.emplace_back([&, t] {
        const Stream::Scope scope{Stream(cat("thread ", t))};
        for (int i = 0; i < 200; ++i) rank.group.barrier(i % 2 == 0 ? async() : Launch()).wait();
      });
    }
  });
  std::size_t calls = 0;
  const tr::Trace trace = load_files(files);
  tr::for_each_collective(trace, [&](std::uint32_t, std::span<const tr::RankCall> participants) {
    for (const auto& [rank, entry] : participants)
      calls += entry != nullptr && entry->state == tr::State::kDone ? 1 : 0;
    return true;
  });
  EXPECT_EQ(calls, 2 * 3 * 200);
}

TEST(Doctor, FindsTheAbsentRankInRecordsThatWrappedAtDifferentPoints) {
  auto files = record_job({.size = 3, .timeout = 1s}, [](Rank& rank) {
    Group alone = rank.group.subgroup({rank.rank}, cat("alone ", rank.rank));
    for (int i = 0; i < 6000; ++i) {
      count_ranks(rank.group);
      for (int extra = 0; extra < rank.rank; ++extra) alone.barrier();
    }
    if (rank.rank == 1) {
      while (!detail::GroupAccess::communicator(rank.group).failure())
        std::this_thread::sleep_for(10ms);
      return;
    }
    // Error messages read the same ring.
    EXPECT_THAT(message_of(ErrorKind::kTimeout, [&] { rank.group.barrier(); }),
                HasSubstr("all_reduce(float32[1], sum) as call 6000 of \"world\""));
  });
  EXPECT_THAT(
      findings_in(files)[0],
      StartsWith(
          "Ranks 0, 2 waited in group \"world\", call 6001: barrier(), but rank 1 never arrived"));
  const tr::Trace trace = load_files(files);
  const tr::Replay replay = tr::plan_replay(trace);
  EXPECT_NEAR(std::ranges::count(replay.ranks[0].ops, detail::Op::kAllReduce,
                                 [](const auto& e) { return e.entry.op(); }),
              16384.0 / 9, 2);
  files.erase(files.begin() + 1);
  EXPECT_THAT(findings_in(files)[0], HasSubstr("All others arrived, so the suspect is rank 1"));
}

TEST(Doctor, SpellsOutMismatchesAndCycles) {
  const auto first_finding = [](const std::function<void(Rank&)>& body) {
    return findings_in(record_job({.size = 3}, [&](Rank& rank) { error_of([&] { body(rank); }); }))
        .at(0);
  };
  EXPECT_THAT(first_finding([](Rank& rank) {
                Floats data(rank.rank == 1 ? 3 : 4);
                rank.group.barrier();
                rank.group.all_reduce(data, data);
              }),
              StartsWith("The ranks first disagree in group \"world\", call 2: rank 1 called "
                         "all_reduce(float32[3], sum), "
                         "but ranks 0, 2 called all_reduce(float32[4], sum).\n  ranks 0-2 called "
                         "from trace_test.cpp:"));
  EXPECT_THAT(first_finding([](Rank& rank) {
                Floats data(3);
                const std::vector<std::size_t> even = {1, 1, 1};
                const std::vector<std::size_t> uneven = {2, 0, 1};
                rank.group.all_to_all(data, rank.rank == 2 ? uneven : even, data, even);
              }),
              HasSubstr("rank 2 sends 2 elements to rank 0, which expects 1"));
  EXPECT_THAT(first_finding([](Rank& rank) {
                Floats data(1);
                rank.group.recv(data, (rank.rank + 1) % 3);
              }),
              AllOf(HasSubstr("cycle: rank 0 waits for rank 1 in"),
                    HasSubstr("; rank 2 waits for rank 0 in")));
}

TEST(RecordReader, UsesWhatPrecedesATornTailAndRefusesOtherVersions) {
  std::string file = record_job({.size = 1}, [](Rank& rank) {
    for (int i = 0; i < 10; ++i) rank.group.barrier();
  })[0];
  file.resize(4 * detail::kMiB + 64 * 3 * 4 + 70);
  const tr::Trace torn = load_files({file});
  EXPECT_EQ(torn.ranks.at(0).calls.size(), 5);
  EXPECT_THAT(torn.notes, ElementsAre(HasSubstr("it ends early")));
  EXPECT_THAT(tr::diagnose(torn).findings, testing::IsEmpty());
  file[8] = 3;
  EXPECT_THAT(message_of(ErrorKind::kInvalidArgument, [&] { load_files({file}); }),
              HasSubstr("file: its format has version 3"));
}

}  // namespace
}  // namespace stretto::test
