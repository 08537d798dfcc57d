#include <fstream>

#include "base/machine.h"
#include "base/settings.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

TEST(Text, ListsRanksAsRuns) {
  EXPECT_EQ(detail::rank_list({3}), "rank 3");
  EXPECT_EQ(detail::rank_list({3, 0, 2, 7, 5, 6}), "ranks 0, 2-3, 5-7");
}

TEST(Text, KeepsNamesFromControllingTheTerminalAndCharactersWhole) {
  EXPECT_EQ(detail::quote("a\x1b[2J\n"), "\"a\\x1b[2J\\x0a\"");
  std::array<char, 4> room{};
  detail::copy_text("ab\xc3\xa9", room.data(), room.size());
  EXPECT_STREQ(room.data(), "ab");
}

TEST(Settings, ReadTheTimeoutAsPeopleTypeIt) {
  const auto timeout = [](const char* text) {
    const Setting setting("STRETTO_TIMEOUT", text);
    return detail::Settings::read().timeout;
  };
  EXPECT_EQ(timeout(" 2.5\r"), 2500ms);
  EXPECT_EQ(timeout("None"), detail::kForever);
  EXPECT_EQ(timeout("1e30"), detail::kForever);
  EXPECT_EQ(timeout(""), std::nullopt);
  for (const char* bad : {"soon", "-1", "0", "5 min", "nan"}) {
    EXPECT_THAT(message_of(ErrorKind::kInvalidArgument, [&] { timeout(bad); }),
                HasSubstr(cat("STRETTO_TIMEOUT is \"", bad, "\"")));
  }
}

class FakeRoot : public testing::Test {
 protected:
  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << text;
  }

  ScratchFolder root;
};

TEST_F(FakeRoot, TheTightestQuotaOfACgroupAndItsAncestorsCounts) {
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  write("sys/fs/cgroup/pod/job/cpu.max", "400000 100000\n");
  EXPECT_EQ(detail::Machine::read(root.path()).quota_cpus, 1.5);
}

TEST_F(FakeRoot, ProcessesShareAQuotaOnlyIfOneCgroupSetsIt) {
  const auto cgroup_of = [&](const std::string& container) {
    write("proc/self/cgroup", "0::/pod/" + container + "\n");
    write("sys/fs/cgroup/pod/" + container + "/cpu.max", "200000 100000\n");
    return detail::Machine::read(root.path()).quota_cgroup;
  };
  EXPECT_NE(cgroup_of("a"), cgroup_of("b"));
  write("sys/fs/cgroup/pod/cpu.max", "100000 100000\n");
  EXPECT_EQ(cgroup_of("a"), cgroup_of("b"));
}

TEST_F(FakeRoot, AVersionOneQuotaIsFoundAtTheContainersTop) {
  write("proc/self/cgroup", "3:cpuset:/x\n2:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(detail::Machine::read(root.path()).quota_cpus, 0.5);
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(detail::Machine::read(root.path()).quota_cpus, 0);
}

TEST_F(FakeRoot, NumaNodesHoldOnlyTheGivenCpus) {
  const std::set<int> cpus = {0, 1, 2, 3, 4, 5, 6, 2000};
  EXPECT_THAT(detail::numa_nodes(cpus, root.path()), ElementsAre(cpus));
  write("sys/devices/system/node/online", "0-2,10\n");
  write("sys/devices/system/node/node0/cpulist", "2-3,6-7\n");
  write("sys/devices/system/node/node1/cpulist", "\n");
  write("sys/devices/system/node/node2/cpulist", "8-15\n");
  write("sys/devices/system/node/node10/cpulist", "0,1,4-5,2000");
  EXPECT_THAT(detail::numa_nodes(cpus, root.path()),
              ElementsAre(ElementsAre(0, 1, 4, 5, 2000), ElementsAre(2, 3, 6)));
}

TEST_F(FakeRoot, TheHardwareThreadsOfACoreCountOnce) {
  EXPECT_EQ(detail::count_cores({0, 1, 4}, root.path()), 3);
  for (int cpu = 0; cpu < 8; ++cpu) {
    write(cat("sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list"),
          cat(cpu % 4, ",", cpu % 4 + 4, "\n"));
  }
  EXPECT_EQ(detail::count_cores({0, 1, 2, 3, 4, 5, 6, 7}, root.path()), 4);
  EXPECT_EQ(detail::count_cores({0, 4, 5}, root.path()), 2);
}

TEST_F(FakeRoot, ObtainableMemoryRespectsTheCgroupButNotItsFileCache) {
  write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\nSwapFree: 0 kB\n");
  EXPECT_EQ(detail::obtainable_bytes(root.path()), 8000 * 1024);
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/memory.max", "1000\n");
  write("sys/fs/cgroup/memory.stat", "anon 300\nfile 600\nshmem 100\n");
  EXPECT_EQ(detail::obtainable_bytes(root.path()), 600);
}

TEST_F(FakeRoot, SwapCountsOnlyAsFarAsTheCgroupMayUseIt) {
  write("proc/meminfo", "MemAvailable: 8000 kB\nSwapFree: 5 kB\n");
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/memory.max", "1000\n");
  write("sys/fs/cgroup/memory.swap.max", "max\n");
  EXPECT_EQ(detail::obtainable_bytes(root.path()), 1000 + 5 * 1024);
  write("sys/fs/cgroup/memory.swap.max", "300\n");
  write("sys/fs/cgroup/memory.swap.current", "100\n");
  EXPECT_EQ(detail::obtainable_bytes(root.path()), 1200);

  write("proc/self/cgroup", "4:memory:/\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n");
  write("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "1500\n");
  write("sys/fs/cgroup/memory/memory.stat", "total_rss 200\ntotal_swap 50\n");
  EXPECT_EQ(detail::obtainable_bytes(root.path()), 1250);
  write("sys/fs/cgroup/memory/memory.swappiness", "0\n");
  EXPECT_EQ(detail::obtainable_bytes(root.path()), 800);
}

TEST(FileStore, KeepsAnyKeyApartAndInsideItsFolder) {
  const ScratchFolder folder;
  FileStore store(folder.path() / "new");
  const std::vector<std::string> keys = {
      "../a", "a/b", "a%47-b", "", std::string(900, 'k'), std::string(901, 'k')};
  EXPECT_EQ(store.get("a/b"), std::nullopt);
  for (const std::string& key : keys) store.set(key, "old");
  for (const std::string& key : keys) store.set(key, key + std::string(5000, '\0'));
  for (const std::string& key : keys) EXPECT_EQ(store.get(key), key + std::string(5000, '\0'));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

}  // namespace
}  // namespace stretto::test
