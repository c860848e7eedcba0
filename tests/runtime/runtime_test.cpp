#include <gtest/gtest.h>

#include <cmath>
#include <fstream>
#include <numeric>

#include "runtime/atomic_file.h"
#include "runtime/host.h"
#include "runtime/random.h"
#include "runtime/units.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

TEST(Region, WhatIsSubtractedAndWhatIsLeftMakeTheWhole) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    Region from;
    Region hole;
    for (uint64_t axis = 0; axis < 3; ++axis) {
      const auto draw = [&](uint64_t which) { return static_cast<int64_t>(subkey(seed, 4 * axis + which) % 5); };
      from.push_back({draw(0), draw(0) + 1 + draw(1)});
      hole.push_back({draw(2), draw(2) + draw(3)});
    }
    int64_t count = element_count(intersect(from, hole));
    for (const Region& box : subtract(from, hole)) {
      EXPECT_TRUE(contains(from, box) && is_empty(intersect(box, hole)));
      count += element_count(box);
    }
    EXPECT_EQ(count, element_count(from));
  }
}

TEST(Region, ACopiedBoxKeepsItsPlaceAndTouchesNothingElse) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    Region box;
    Region from;
    Region to;
    for (uint64_t axis = 0; axis < seed % 5; ++axis) {
      const auto draw = [&](uint64_t which) { return static_cast<int64_t>(subkey(seed, 5 * axis + which) % 3); };
      box.push_back({4, 5 + draw(0)});
      from.push_back({4 - draw(1) / 2, box.back().end + draw(2) / 2});
      to.push_back({4 - draw(3) / 2, box.back().end + draw(4) / 2});
    }
    std::vector<int64_t> source(element_count(from));
    std::iota(source.begin(), source.end(), 0);
    std::vector<int64_t> target(element_count(to), -1);
    copy_box(box, source.data(), from, target.data(), to, sizeof(int64_t));
    const Shape strides = packed_strides(shape_of(to));
    for (int64_t index = 0; index < std::ssize(target); ++index) {
      Region point;
      for (size_t axis = 0; axis < to.size(); ++axis) {
        const int64_t position = to[axis].begin + index / strides[axis] % to[axis].size();
        point.push_back({position, position + 1});
      }
      ASSERT_EQ(target[index], contains(box, point) ? offset_of(point, from) : -1) << seed;
    }
  }
}

TEST(Tensor, CropsAndTransposes) {
  const Tensor tensor({2, 3}, {0, 1, 2, 3, 4, 5});
  EXPECT_EQ(tensor.cropped({{0, 2}, {1, 3}}), Tensor({2, 2}, {1, 2, 4, 5}));
  EXPECT_EQ(tensor.transposed({1, 0}), Tensor({3, 2}, {0, 3, 1, 4, 2, 5}));
  expect_error([] { element_count(Shape{1 << 30, 1 << 30, 1 << 30}); }, {"too large"});
}

TEST(Tensor, HalfPrecisionRoundsToEvenAndSurvivesARoundTrip) {
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    if (!std::isnan(from_f16(bits))) {
      ASSERT_EQ(to_f16(from_f16(bits)), bits);
    }
  }
  EXPECT_EQ(from_f16(to_f16(2049)), 2048);
  EXPECT_EQ(from_f16(to_f16(2051)), 2052);
  EXPECT_EQ(from_f16(to_f16(1e6)), INFINITY);
  EXPECT_EQ(from_bf16(to_bf16(257)), 256);
  EXPECT_EQ(from_bf16(to_bf16(259)), 260);
}

TEST(Units, SizesAndGlobs) {
  EXPECT_EQ(parse_bytes("11GiB"), 11 * kGiB);
  EXPECT_EQ(parse_bytes("1.5 g"), 1536 * kMiB);
  EXPECT_EQ(parse_bytes("500MB"), 500'000'000);
  for (const char* wrong : {"", "GiB", "-1GiB", "3 apples", "nan", "1e99"})
    expect_error([&] { parse_bytes(wrong); }, {"11GiB"});
  EXPECT_TRUE(matches_glob("down.*.w?ight", "down.0.1.weight"));
  EXPECT_FALSE(matches_glob("down*bias", "down.0.bias.extra"));
}

TEST(AtomicFile, LeavesTheOldFileUnlessCommitted) {
  const ScratchFolder folder;
  write_file(folder / "result", "old");
  AtomicFile(folder / "result").append("unfinished");
  EXPECT_EQ(std::filesystem::file_size(folder / "result"), 3);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
  expect_error([&] { write_file(folder / "missing" / "result", ""); }, {"missing/result"});
}

TEST(Host, RespectsControlGroupsOfBothVersions) {
  const ScratchFolder root;
  const auto write = [&](const std::string& name, const std::string& contents) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << contents;
  };
  write("proc/self/cgroup", "0::/jobs/mine\n");
  write("sys/fs/cgroup/jobs/memory.max", "1048576\n");
  write("sys/fs/cgroup/jobs/mine/memory.max", "max\n");
  write("sys/fs/cgroup/jobs/mine/cpu.max", "50000 100000\n");
  EXPECT_EQ(inspect_host(root.path()).memory_bytes, kMiB);
  EXPECT_EQ(inspect_host(root.path()).cores, 1);

  write("proc/self/cgroup", "4:memory:/old\n3:cpu,cpuacct:/old\n");
  write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "2097152\n");
  write("sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu,cpuacct/old/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(inspect_host(root.path()).memory_bytes, 2 * kMiB);
  EXPECT_EQ(inspect_host(root.path()).cores, inspect_host(root / "none").cores);
}

}  // namespace
}  // namespace ortrain::testing
