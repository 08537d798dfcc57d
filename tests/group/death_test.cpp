// Ranks in processes of their own, which are killed, stopped or starved.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "shm/liveness.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

class KilledProcesses : public testing::Test {
 protected:
  void SetUp() override {
    if (!detail::Liveness::detects_death()) GTEST_SKIP() << "this system has no robust mutexes";
  }

  // Leaves a child behind that holds all its descriptors until the test's folder is gone.
  static void die_leaving_a_worker(Store& store) {
    store.set("test runs", "");
    if (fork() == 0) {
      for (int i = 0; i < 6000 && store.get("test runs"); ++i) usleep(10000);
      _exit(0);
    }
    raise(SIGKILL);
  }
};

TEST_F(KilledProcesses, AreNamedBetweenCallsThoughAWorkerLivesOnAndSurvivorsRegroup) {
  Processes ranks(3, [](Store& store, int rank) {
    Group world(store, rank, 3);
    count_ranks(world);
    if (rank == 2) die_leaving_a_worker(store);
    const Error error = error_of([&] { world.barrier(); });
    Group survivors = world.subgroup({0, 1}, "survivors");
    return cat(count_ranks(survivors), " ", error.kind() == ErrorKind::kRankLost, " ",
               error.what());
  });
  for (const int rank : {0, 1}) {
    EXPECT_THAT(ranks.report(rank), StartsWith("2 1 group \"world\", call 2: rank 2 died (killed "
                                               "or crashed), so barrier() cannot finish."));
  }
}

// Rank 1 is slow to find rank 2, which dies as soon as it has finished exchanging addresses.
class StoreThatDelaysAndKills final : public Store {
 public:
  StoreThatDelaysAndKills(Store& store, int rank) : store_(store), rank_(rank) {}

  void set(const std::string& key, const std::string& value) override {
    if (rank_ == 2 && key.starts_with("stretto/hosts/")) raise(SIGKILL);
    store_.set(key, value);
  }
  std::optional<std::string> get(const std::string& key) override {
    if (rank_ == 1 && key == "stretto/world/2") std::this_thread::sleep_for(300ms);
    return store_.get(key);
  }

 private:
  Store& store_;
  int rank_;
};

TEST_F(KilledProcesses, AreNamedInASetUpAcrossHostsByASlowRankOfTheirOwnHost) {
  const Setting hosts("STRETTO_PRETEND_HOSTS", "a,b,b");
  Processes ranks(3, [](Store& store, int rank) {
    StoreThatDelaysAndKills hostile(store, rank);
    const Group world(hostile, rank, 3, {.timeout = 20s});
    return "joined";
  });
  for (const int rank : {0, 1}) EXPECT_THAT(ranks.report(rank), HasSubstr("set-up: rank 2 died"));
}

TEST_F(KilledProcesses, AreNamedWhileAnotherRankIsStillAbsent) {
  Processes ranks(3, [](Store& store, int rank) {
    Group world(store, rank, 3);
    world.barrier();
    if (rank == 2) sleep_for_ever();
    const Work work = world.barrier(async());
    if (rank == 1) raise(SIGKILL);
    work.wait();
    return "finished";
  });
  EXPECT_THAT(ranks.report(0), HasSubstr("rank 1 died"));
}

TEST_F(KilledProcesses, AreNamedWhileALaterGroupIsSetUp) {
  Processes ranks(3, [](Store& store, int rank) {
    Group world(store, rank, 3);
    if (rank == 0) die_leaving_a_worker(store);
    world.subgroup({2, 1, 0}, "later");
    return "made";
  });
  for (const int rank : {1, 2}) {
    EXPECT_THAT(ranks.report(rank), StartsWith("group \"later\", set-up: rank 0 died"));
  }
}

TEST_F(KilledProcesses, LeaveACardThatDoesNotTrapTheNextRun) {
  Processes ranks(3, [](Store& store, int process) {
    if (process == 2) {
      while (!store.get("second run")) usleep(1000);
      usleep(100000);
    } else {
      Group first(store, process, 2);
      if (process == 1) die_leaving_a_worker(store);
      error_of([&] { first.barrier(); });
    }
    store.set("second run", "");
    Group second(store, process / 2, 2);
    return cat(count_ranks(second));
  });
  EXPECT_EQ(ranks.report(0), "2");
}

TEST_F(KilledProcesses, FailAReceiveFromAnySourceButACleanExitDoesNot) {
  Processes ranks(4, [](Store& store, int rank) -> std::string {
    Group world(store, rank, 4);
    Floats data = {static_cast<float>(rank)};
    if (rank == 1) return "left";
    if (rank == 0) {
      const int source = world.recv(data).source();
      world.send(data, 3);
      return cat(source, " ", error_of([&] { world.recv(data); }).what());
    }
    if (rank == 3) {
      world.recv(data, 0);
      raise(SIGKILL);
    }
    usleep(200000);
    world.send(data, 0);
    sleep_for_ever();
  });
  EXPECT_THAT(ranks.report(0), AllOf(StartsWith("2 "), HasSubstr(": rank 3 died")));
}

TEST(StoppedProcesses, AreNamedAsSuchAtTheTimeout) {
  Processes ranks(2, [](Store& store, int rank) {
    Group world(store, rank, 2, {.timeout = 2s});
    world.barrier();
    if (rank == 1) raise(SIGSTOP);
    world.barrier();
    return "finished";
  });
  EXPECT_THAT(ranks.report(0), AllOf(HasSubstr("waiting for rank 1"), HasSubstr("is stopped")));
}

TEST(ExitingProcesses, AreNamedWithTheirStatusAndExitDespiteWorkInFlight) {
  Processes ranks(3, [](Store& store, int rank) -> std::string {
    Group world(store, rank, 3);
    Floats data(1);
    if (rank == 0) {
      Group second = world.subgroup({0, 2}, "second");
      return cat(error_of([&] { world.recv(data, 1); }).what(),
                 error_of([&] { second.barrier(); }).what());
    }
    std::optional<Group> second;
    if (rank == 2) second = world.subgroup({0, 2}, "second");
    world.recv(data, 0, 0, async());
    std::exit(rank == 1 ? 0 : 3);
  });
  EXPECT_THAT(ranks.report(0),
              AllOf(HasSubstr("rank 1 exited, so"), HasSubstr("rank 2 exited with an error")));
  EXPECT_EQ(ranks.report(1), "exit 0");
}

TEST(ForkedProcesses, GetAnErrorAndHarmNothing) {
  Processes ranks(2, [](Store& store, int rank) {
    Group world(store, rank, 2);
    auto memory = shared_memory(4);
    *static_cast<int*>(memory.get()) = 7;
    const pid_t child = fork();
    if (child == 0) {
      const std::string message = error_of([&] { world.barrier(); }).what();
      world.abort();
      memory.reset();
      {
        const Group dropped = std::move(world);
      }
      _exit(message.find("forked child") == std::string::npos ? 1 : 0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    return cat(status, " ", count_ranks(world), " ", *static_cast<int*>(memory.get()));
  });
  EXPECT_EQ(ranks.report(0), "0 2 7");
}

void set_limit(__rlimit_resource resource, rlim_t value) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = value;
  setrlimit(resource, &limit);
}

TEST(StarvedProcesses, GetAClearErrorWithoutDescriptorsOrMemory) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "UBSan opens a pipe to check a virtual call, so it needs descriptors itself";
#endif
  Processes ranks(2, [](Store& store, int process) {
    const auto resource = process == 0 ? RLIMIT_NOFILE : RLIMIT_FSIZE;
    set_limit(resource, process == 0 ? dup(0) + 2 : 100000);
    const std::string message =
        error_of([&] { const Group world(store, 0, 1, {.name = cat(process)}); }).what();
    set_limit(resource, 1024);
    return message;
  });
  EXPECT_THAT(ranks.report(0), HasSubstr("out of file descriptors"));
  EXPECT_THAT(ranks.report(1), HasSubstr("out of memory"));
}

std::string census() {
  const auto entries = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  std::ifstream maps("/proc/self/maps");
  int mappings = 0;
  for (std::string line; std::getline(maps, line);)
    mappings += line.find("memfd") != std::string::npos ? 1 : 0;
  return cat(entries("/proc/self/fd"), " descriptors, ", entries("/proc/self/task"), " threads, ",
             mappings, " mappings");
}

TEST(BusyProcesses, LeakNothingOverAThousandGroupsAndHoldTwoHundredAtOnce) {
  Processes ranks(2, [](Store& store, int rank) -> std::string {
    set_limit(RLIMIT_NOFILE, 1024);
    Group world(store, rank, 2);
    Floats data(1000);
    const auto use_one = [&](int i) {
      Group group =
          i % 2 == 0 ? world.subgroup({0, 1}, "again") : Group(store, rank, 2, {.name = "again"});
      group.all_reduce(data, data, {}, async()).wait();
      rank == 0 ? group.send(data, 1) : group.recv(data, 0);
      return group;
    };
    const std::string before = census();
    for (int i = 0; i < 1000; ++i) use_one(i);
    if (census() != before) return cat(before, " became ", census());
    std::vector<Group> alive;
    alive.reserve(200);
    for (int i = 0; i < 200; ++i) alive.push_back(use_one(i));
    return cat(count_ranks(alive.front()) + count_ranks(alive.back()));
  });
  EXPECT_EQ(ranks.report(0), "4");
}

}  // namespace
}  // namespace stretto::test
