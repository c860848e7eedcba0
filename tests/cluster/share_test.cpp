// Which GPUs each rank takes.
#include <gtest/gtest.h>

#include "backends/cluster/launcher.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

using Seen = std::vector<std::vector<std::string>>;
using Shares = std::vector<std::vector<int>>;

Shares shares_of(const Seen& seen) {
  Shares shares;
  for (int rank = 0; rank < std::ssize(seen); ++rank) shares.push_back(share_of_gpus(seen, rank));
  return shares;
}

TEST(ShareOfGpus, IsAllThatALauncherHasGivenToOneRank) {
  EXPECT_EQ(shares_of({{"a", "b", "c", "d"}, {"e", "f", "g", "h"}}), (Shares{{0, 1, 2, 3}, {0, 1, 2, 3}}));
}

TEST(ShareOfGpus, LeavesNoneIdle) {
  EXPECT_EQ(shares_of(Seen(3, {"a", "b", "c", "d", "e", "f", "g", "h"})), (Shares{{0, 1, 2}, {3, 4, 5}, {6, 7}}));
}

TEST(ShareOfGpus, FollowsTheUuidWhateverTheNumber) {
  EXPECT_EQ(shares_of({{"a", "b"}, {"c", "d"}, {"b", "a"}}), (Shares{{0}, {0, 1}, {0}}));
}

TEST(ShareOfGpus, RefusesMoreRanksThanGpus) {
  expect_error([] { shares_of(Seen(3, {"a", "b"})); }, {"3 ranks see the same 2 GPUs", "at most 2"});
}

}  // namespace
}  // namespace ortrain::testing
