#include "kernels/copy.h"

#include <numeric>

#include "kernels/bypass.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

TEST(Copy, EveryWayCopiesExactlyItsBytesAtAnyAlignment) {
  constexpr std::size_t kTarget = 8192;
  for (const auto copy : {detail::copy_bytes, detail::copy_into_cache, detail::copy_past_cache}) {
    for (const std::size_t bytes : {0, 1, 3, 33, 63, 64, 129, 2047, 2048, 4099}) {
      for (std::size_t lead = 0; lead < 70; ++lead) {
        std::vector<std::uint8_t> memory(2 * kTarget);
        std::iota(memory.begin(), memory.begin() + kTarget, 1);
        std::vector<std::uint8_t> expected = memory;
        for (std::size_t i = 0; i < bytes; ++i) expected[kTarget + lead + i] = memory[i];
        auto* const start = reinterpret_cast<std::byte*>(memory.data());
        copy(start + kTarget + lead, start, bytes);
        ASSERT_TRUE(memory == expected) << bytes << " bytes, " << lead << " further on";
      }
    }
  }
}

TEST(Copy, BypassFollowsTheFasterWayThroughNoiseAndChange) {
  detail::Bypass bypass;
  const auto count_bypassed = [&](double ordinary) {
    int count = 0;
    for (int copy = 0; copy < 1000; ++copy) {
      const bool bypasses = bypass.wanted();
      const double interruption = copy % 10 == 0 ? 1e-6 : 0;
      bypass.learn(bypasses, (bypasses ? 1e-10 : ordinary) + interruption);
      count += bypasses ? 1 : 0;
    }
    return count;
  };
  EXPECT_LT(count_bypassed(5e-11), 30);
  EXPECT_GT(count_bypassed(25e-11), 950);
  EXPECT_LT(count_bypassed(5e-11), 150);
}

}  // namespace
}  // namespace stretto::test
