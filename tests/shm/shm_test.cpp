#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <thread>

#include "shm/endpoint.h"
#include "shm/published.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::kMiB;

std::size_t resident_bytes(const detail::Arena& arena) {
  struct stat status = {};
  fstat(arena.mapping()->descriptor(), &status);
  return status.st_blocks * 512;
}

TEST(Arena, CommitsOnlyWhatIsAskedForAndGivesItBackZeroed) {
  detail::Arena arena;
  const auto range = arena.allocate(100 * kMiB, kMiB);
  EXPECT_EQ(resident_bytes(arena), kMiB);
  *arena.mapping()->at<int>(range.offset) = 7;
  arena.release(range);
  EXPECT_EQ(resident_bytes(arena), 0);
  EXPECT_EQ(arena.allocate(100 * kMiB, kMiB).offset, range.offset);
  EXPECT_EQ(*arena.mapping()->at<int>(range.offset), 0);
}

// Makes fallocate fail on the calling thread. Returns false if the kernel does not allow that.
bool refuse_fallocate() {
  std::array<sock_filter, 4> filter = {{
      {BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
      {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, SYS_fallocate},
      {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | ENOTSUP},
      {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW},
  }};
  const sock_fprog program = {filter.size(), filter.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST(Arena, ReusesMemoryInWhichNoHoleCanBePunched) {
  detail::Arena arena;
  const auto range = arena.allocate(8 * kMiB, kMiB);
  int& last = *arena.mapping()->at<int>(range.offset + kMiB - sizeof(int));
  last = 7;
  bool was_refused = false;
  std::thread([&] {
    was_refused = refuse_fallocate();
    arena.release(range);
  }).join();
  if (!was_refused) GTEST_SKIP() << "seccomp is not available";
  EXPECT_EQ(resident_bytes(arena), kMiB);
  EXPECT_EQ(arena.allocate(8 * kMiB, kMiB).offset, range.offset);
  EXPECT_EQ(last, 0);
}

TEST(Arena, JoinsFreedNeighboursButNeverAcrossSegments) {
  detail::Arena arena;
  std::vector<detail::Range> ranges(6);
  for (auto& range : ranges) range = arena.allocate(16 * kMiB, 0);
  for (const int i : {1, 3, 2, 5, 0, 4}) arena.release(ranges[i]);
  EXPECT_EQ(arena.allocate(64 * kMiB, 0).offset, 32 * kMiB);
  EXPECT_EQ(arena.allocate(32 * kMiB, 0).offset, 0);
}

TEST(Arena, RefusesMoreThanTheMachineHasAndGoesOn) {
  detail::Arena arena;
  const std::size_t huge = std::size_t{1} << 44;
  EXPECT_THAT(message_of(ErrorKind::kSystem, [&] { arena.allocate(huge, huge); }),
              HasSubstr("out of memory"));
  EXPECT_EQ(arena.allocate(1, 1).offset, 0);
}

TEST(Heap, KeepsABoundedAmountForReuse) {
  detail::Arena arena;
  detail::Heap heap(arena);
  const void* first = heap.allocate(kMiB).get();
  EXPECT_EQ(heap.allocate(kMiB).get(), first);
  for (std::size_t size = 40; size < 46; ++size) heap.allocate(size * kMiB);
  EXPECT_LE(resident_bytes(arena), detail::Heap::kKeptBytes);
}

TEST(Published, NeverShowsHalfOfAWrite) {
  using Value = std::array<std::uint64_t, 32>;
  detail::Published<Value> published;
  EXPECT_EQ(published.read(), std::nullopt);
  const std::jthread writer([&](const std::stop_token& stop) {
    for (Value value{}; !stop.stop_requested(); value.fill(value[0] + 1)) {
      published.write(value);
      if (value[0] % 4 == 0) std::this_thread::yield();
    }
  });
  for (int seen = 0; seen < 20000;) {
    if (const auto value = published.read()) {
      ASSERT_EQ(std::ranges::count(*value, value->front()), value->size());
      ++seen;
    }
  }
}

detail::Descriptor stray_connection(detail::ShmAddress address) {
  detail::Descriptor stray(socket(AF_UNIX, SOCK_SEQPACKET, 0));
  sockaddr_un name = {.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t length = cat("stretto-", std::hex, address.id).copy(name.sun_path + 1, 99);
  const auto bytes = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  if (connect(stray.get(), reinterpret_cast<sockaddr*>(&name), bytes) != 0)
    throw std::runtime_error("refused");
  return stray;
}

bool hands_over(detail::ShmAddress address) {
  for (int attempt = 0; attempt < 20; ++attempt) {
    if (const auto answer = detail::fetch_descriptor(address)) return static_cast<bool>(*answer);
  }
  return false;
}

TEST(Exchange, NeedsTheSecretAndIgnoresStrays) {
  const detail::ShmEndpoint node(std::make_shared<detail::ProcessTable>());
  std::vector<detail::Descriptor> strays(40);
  for (auto& stray : strays) stray = stray_connection(node.address());
  send(strays.back().get(), "GET / HTTP/1.0", 14, MSG_NOSIGNAL);
  EXPECT_FALSE(hands_over({node.address().id, node.address().secret + 1}));
  EXPECT_FALSE(hands_over({node.address().id + 1, node.address().secret}));
  EXPECT_TRUE(hands_over(node.address()));
}

TEST(ExchangeProcesses, AnotherUserGetsNothingEvenWithTheSecret) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  Processes users(2, [](Store& store, int user) -> std::string {
    detail::ShmAddress address;
    if (user == 0) {
      const detail::ShmEndpoint node(std::make_shared<detail::ProcessTable>());
      store.set("address", cat(node.address().id, " ", node.address().secret));
      sleep_for_ever();
    }
    while (!store.get("address")) std::this_thread::sleep_for(1ms);
    std::istringstream(store.get("address").value_or("")) >> address.id >> address.secret;
    // Past the client's own check, straight to the server.
    const auto answered = [&] {
      const auto stray = stray_connection(address);
      send(stray.get(), &address.secret, sizeof address.secret, MSG_NOSIGNAL);
      char byte = 0;
      return recv(stray.get(), &byte, 1, 0) > 0;
    };
    const bool as_owner = answered();
    if (seteuid(65534) != 0) return "cannot change user";
    const std::string as_other = cat(answered(), hands_over(address));
    return seteuid(0) == 0 ? cat(as_owner, as_other) : "cannot change back";
  });
  EXPECT_EQ(users.report(1), "100");
}

}  // namespace
}  // namespace stretto::test
