// Groups that have only a Store and span pretend hosts through UCX, with ranks as processes.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "comm/process.h"
#include "support/testing.h"
#include "transport/ucx/ucx_engine.h"

namespace stretto::test {
namespace {

class OnUcx : public testing::Test {
 protected:
  void SetUp() override {
#ifndef STRETTO_TESTS_UCX
    GTEST_SKIP() << "UCX is not tested in this build";
#endif
  }

  static void wait_for(Store& store, const std::string& key) {
    while (!store.get(key)) std::this_thread::sleep_for(10ms);
  }

  // In a world of 16 hosts, nothing has connected these two.
  static constexpr int kNear = 2;
  static constexpr int kFar = 13;

  // The error of a receive from a rank that has ended its part in this way before.
  static std::string error_after(const std::function<void(Store&, std::optional<Group>&)>& ending) {
    const Setting hosts("STRETTO_PRETEND_HOSTS", a_host_each(16).c_str());
    Processes ranks(16, [&](Store& store, int rank) {
      Group world(store, rank, 16);
      std::optional<Group> group = world.subgroup(detail::iota(16), "all");
      store.set(cat("joined ", rank), "");
      for (int other = 0; other < 16; ++other) wait_for(store, cat("joined ", other));
      if (rank == kFar) ending(store, group);
      if (rank != kNear) sleep_for_ever();
      std::this_thread::sleep_for(300ms);
      Floats data(1);
      group->recv(data, kFar);
      return "received";
    });
    return ranks.report(kNear);
  }
};

// Tells all ranks through the store that a message has arrived.
class Announcer final : public detail::NetEngine::Listener {
 public:
  explicit Announcer(Store& store) : store_(store) {}
  Destination on_header(const detail::NetHeader& /*header*/) override {
    return {{}, [this](bool /*ok*/) { store_.set("arrived", ""); }};
  }
  void on_lost(int /*peer*/) override {}
  bool has_sleepers() const override { return true; }

 private:
  Store& store_;
};

// Rank 0 behaves as on UCX 1.13, and rank 1 as on a later release.
TEST_F(OnUcx, AnOldReleaseCanConnectToANewOne) {
  Processes ranks(2, [](Store& store, int rank) {
    detail::UcxLibrary ucx = detail::UcxLibrary::load("");
    Announcer listener(store);
    detail::UcxEngine engine(ucx, "lo");
    ucx.version = {1, rank == 0 ? 13 : 14};
    store.set(cat(rank), engine.own_address());
    for (const char* key : {"0", "1"}) wait_for(store, key);
    engine.set_addresses(rank, {store.get("0").value_or(""), store.get("1").value_or("")});
    engine.start(listener);
    if (rank == 0) engine.send(1, {}, {}, {});
    for (int looks = 0; looks < 2000 && !store.get("arrived"); ++looks)
      std::this_thread::sleep_for(10ms);
    return store.get("arrived") ? "arrived" : "silence";
  });
  EXPECT_EQ(ranks.report(0), "arrived");
  EXPECT_EQ(ranks.report(1), "arrived");
}

TEST_F(OnUcx, SixtyFourHostsNeedFewConnectionsAndAllNameADeath) {
  constexpr int kSize = 64;
  const Setting hosts("STRETTO_PRETEND_HOSTS", a_host_each(kSize).c_str());
  Processes ranks(kSize, [](Store& store, int rank) {
    Group world(store, rank, kSize);
    for (const std::size_t count : {1, 10'000, 300'000}) {
      Floats data(count, 1);
      world.all_reduce(data, data);
      if (data != Floats(count, kSize)) return cat("wrong sum of ", count);
    }
    if (count_tcp_connections() > 16) return cat(count_tcp_connections(), " connections");
    if (count_threads() > 6) return cat(count_threads(), " threads");
    world.barrier();
    if (rank == 37) raise(SIGKILL);
    return cat(count_ranks(world));
  });
  for (int rank = 0; rank < kSize; ++rank) {
    EXPECT_THAT(ranks.report(rank), HasSubstr(rank == 37 ? "signal 9" : "rank 37 died"));
  }
}

TEST_F(OnUcx, ARankThatDiesWhileItConnectsIsNamed) {
  constexpr int kSize = 12;
  const Setting hosts("STRETTO_PRETEND_HOSTS", a_host_each(kSize).c_str());
  for (const int microseconds : {100, 300, 1000, 2000, 4000}) {
    Processes ranks(kSize, [&](Store& store, int rank) {
      Group world(store, rank, kSize);
      Floats data(kSize * 5000);
      world.barrier();
      if (rank == 0) ualarm(microseconds, 0);
      for (;;) world.all_to_all(data, data);
      return "";
    });
    for (int rank = 1; rank < kSize; ++rank)
      EXPECT_THAT(ranks.report(rank), HasSubstr("rank 0 died"));
  }
}

TEST_F(OnUcx, ARankThatWasNeverConnectedIsKnownToHaveDied) {
  EXPECT_THAT(error_after([](Store& /*store*/, auto& /*group*/) { raise(SIGKILL); }),
              HasSubstr("rank 13 died"));
}

TEST_F(OnUcx, ARankThatWasNeverConnectedIsKnownToHaveDiedThoughItsChildLives) {
  const auto die_leaving_a_child = [](Store& store, auto& /*group*/) {
    if (fork() == 0) {
      for (int i = 0; i < 6000 && store.get("joined 0"); ++i)
        usleep(10000);  // Until the test ends.
      _exit(0);
    }
    raise(SIGKILL);
  };
  EXPECT_THAT(error_after(die_leaving_a_child), HasSubstr("rank 13 died"));
}

TEST_F(OnUcx, ARankThatWasNeverConnectedIsKnownToHaveExited) {
  const auto exit_with_error = [](Store& /*store*/, auto& /*group*/) {
    detail::finish_exit(detail::ExitState::kError);
    _exit(1);
  };
  EXPECT_THAT(error_after(exit_with_error), HasSubstr("rank 13 exited with an error"));
}

TEST_F(OnUcx, ARankThatWasNeverConnectedIsKnownToHaveLeftTheGroup) {
  EXPECT_THAT(error_after([](Store& /*store*/, auto& group) { group.reset(); }),
              HasSubstr("rank 13 left the group"));
}

TEST_F(OnUcx, AnAbortIsPassedOnByIdleRanks) {
  EXPECT_THAT(error_after([](Store& /*store*/, auto& group) { group->abort(); }),
              HasSubstr("aborted by rank 13"));
}

TEST_F(OnUcx, SignalsAndMemoryHooksStayTheProgramsOwn) {
  const Setting hosts("STRETTO_PRETEND_HOSTS", "a,b");
  Processes ranks(2, [](Store& store, int rank) {
    const auto state = [] {
      std::string text;
      for (int signal = 1; signal < NSIG; ++signal) {
        struct sigaction action = {};
        sigaction(signal, nullptr, &action);
        text += cat(reinterpret_cast<void*>(action.sa_handler), " ");
      }
      stack_t stack = {};
      sigaltstack(nullptr, &stack);
      // UCX installs a hook by rewriting the start of the function.
      const auto* const munmap_code = static_cast<const char*>(dlsym(RTLD_NEXT, "munmap"));
      return cat(text, stack.ss_sp, std::string_view(munmap_code, 16));
    };
    const std::string before = state();
    Group world(store, rank, 2);
    Floats data(1'000'000);
    world.all_reduce(data, data);
    return state() == before ? "unchanged" : "changed";
  });
  for (const int rank : {0, 1}) EXPECT_EQ(ranks.report(rank), "unchanged");
}

TEST_F(OnUcx, AForkedChildsExitDoesNotDisturbItsParent) {
  const Setting hosts("STRETTO_PRETEND_HOSTS", "a,b");
  Processes ranks(2, [](Store& store, int rank) {
    Group world(store, rank, 2);
    count_ranks(world);
    const pid_t child = fork();
    if (child == 0) std::exit(count_tcp_connections());
    int status = -1;
    waitpid(child, &status, 0);
    return cat(status, " ", count_ranks(world));
  });
  for (const int rank : {0, 1}) EXPECT_EQ(ranks.report(rank), "0 2");
}

TEST_F(OnUcx, ARankWithoutItIsNamedOnAll) {
  const Setting hosts("STRETTO_PRETEND_HOSTS", "a,a,b");
  Processes ranks(3, [](Store& store, int rank) {
    if (rank == 1) setenv("UCX_NET_DEVICES", "missing0", 1);
    const Group world(store, rank, 3);
    return "joined";
  });
  for (const int rank : {0, 1, 2}) {
    EXPECT_THAT(ranks.report(rank), AllOf(HasSubstr("rank 1 could not connect through UCX"),
                                          HasSubstr("missing0"), HasSubstr("group_from_mpi")));
  }
}

TEST_F(OnUcx, GlooIsRefusedWithoutPyTorch) {
  const Setting hosts("STRETTO_PRETEND_HOSTS", "a,b");
  const Setting engine("STRETTO_NETWORK", "gloo");
  Processes ranks(2, [](Store& store, int rank) {
    const Group world(store, rank, 2);
    return "joined";
  });
  for (const int rank : {0, 1}) {
    EXPECT_THAT(ranks.report(rank), HasSubstr("Gloo is there only for groups that PyTorch makes"));
  }
}

}  // namespace
}  // namespace stretto::test
