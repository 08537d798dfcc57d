#include "call/site.h"

#include "call/partings.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

using testing::ContainsRegex;

std::string called_from(const char* ranks, int line) {
  return cat(ranks, " called from site_test.cpp:", line, "(,|;|\n|$)");
}

TEST(Site, OfEachPartyToAMismatchIsTheLineOfItsCall) {
  for (const char* hosts : {"", "a,a,b"}) {
    run_ranks({.size = 3, .hosts = hosts}, [](Rank& rank) {
      Floats data(3);
      const int line = __LINE__;
      const auto blocking = [&] { rank.group.barrier(); };
      const auto asynchronous = [&] { return rank.group.broadcast(data, 0, async()); };
      const auto step = [&] { rank.rank == 0 ? blocking() : asynchronous().wait(); };
      EXPECT_THAT(message_of(ErrorKind::kMismatch, step),
                  AllOf(ContainsRegex(called_from("rank 0", line + 1)),
                        ContainsRegex(called_from("ranks 1-2", line + 2))));
    });
  }
}

void barrier_for_caller(Group& group,
                        std::source_location caller = std::source_location::current()) {
  group.barrier({.async = false, .owner = {}, .site = caller});
}

TEST(Site, CanBePassedOnByAWrapper) {
  run_ranks({.timeout = 300ms}, [](Rank& rank) {
    if (rank.rank == 1) return std::this_thread::sleep_for(1500ms);
    const int line = __LINE__;
    const auto step = [&] { barrier_for_caller(rank.group); };
    EXPECT_THAT(message_of(ErrorKind::kTimeout, step),
                ContainsRegex(called_from("rank 0", line + 1)));
  });
}

TEST(Site, OfASurplusCallIsShownMuchLaterOnManyHosts) {
  for (const char* hosts : {"", "a,a,b,c,d,e,f"}) {
    run_ranks({.size = 7, .hosts = hosts}, [](Rank& rank) {
      Floats data(100'000);
      const int line = __LINE__;
      const auto surplus = [&] { rank.group.all_reduce(data, data); };
      const auto usual = [&] { rank.group.all_reduce(data, data); };
      const auto program = [&] {
        usual();
        if (rank.rank == 5) surplus();
        for (int step = 0; step < 5; ++step) usual();
        rank.group.barrier();
      };
      EXPECT_THAT(message_of(ErrorKind::kMismatch, program),
                  ContainsRegex("first parted in group \"world\", call 2: .*" +
                                called_from("rank 5", line + 1)));
    });
  }
}

TEST(Site, KeepsTheEndOfALongPathAndIsValidText) {
  const std::string file = std::string(500, 'd') + "/\xff\n.py";
  const detail::Site site = detail::intern_site({file, 7, "f"}, {}, "a\tb", detail::Issuer::kDdp);
  EXPECT_THAT(detail::text_of_site(site.index()).describe(),
              AllOf(StartsWith("...ddd"),
                    testing::EndsWith("d/??.py:7 in f, through DDP, on thread \"a?b\"")));
}

TEST(Site, HasTheSameLineWhereverTheProgramIsKept) {
  const auto line_of = [](std::string_view file, int line) {
    return detail::intern_site({file, line}, {}, "", detail::Issuer::kProgram).line();
  };
  EXPECT_EQ(line_of("/a/train.py", 3), line_of("/b/train.py", 3));
  EXPECT_NE(line_of("/a/train.py", 3), line_of("/a/train.py", 4));
}

TEST(PartingFilter, KeepsOnlyTheStartOfEachNewWayOfParting) {
  detail::PartingFilter filter;
  EXPECT_TRUE(filter.is_new_parting(1, 10));
  EXPECT_FALSE(filter.is_new_parting(2, 11));
  EXPECT_FALSE(filter.is_new_parting(5, 10));
  EXPECT_TRUE(filter.is_new_parting(9, 11));
}

}  // namespace
}  // namespace stretto::test
