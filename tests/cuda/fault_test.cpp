// What the back end does about machines that are missing something, or broken.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <fstream>
#include <future>

#include "ops/convolution.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "tests/cuda/gpus.h"
#include "tests/cuda/stand_in/control.h"
#include "tests/ops/driver.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

using stand_in::ScopedSettings;

void expect_unavailable(const stand_in::Settings& settings, std::string_view words) {
  const ScopedSettings machine(settings);
  const GpuInventory inventory = plugin().inventory();
  EXPECT_TRUE(inventory.devices.empty());
  EXPECT_NE(inventory.why_unavailable.find(words), std::string::npos) << inventory.why_unavailable;
  expect_error([] { open_gpus({"cuda:0"}); }, {words});
}

TEST(Machine, SaysWhyThereIsNoGpu) {
  expect_unavailable({.driver_version = -1}, "No NVIDIA driver");
  expect_unavailable({.driver_version = 11040}, "for CUDA 11.4");
  expect_unavailable({.gpus = 0}, "CUDA_VISIBLE_DEVICES");
  expect_unavailable({.cudnn_version = 91500}, "cuDNN 9.15.0 is too old");
  expect_unavailable({.nccl_version = 22700}, "NCCL 2.27.0 is too old");
}

TEST(Machine, LeavesTheCallersCurrentGpuAsItWas) {
  ASSERT_EQ(cudaSetDevice(2), cudaSuccess);
  EXPECT_EQ(DeviceFloats(*open_gpus({"cuda:0", "cuda:1"}), 1, {7}).read().front(), 7);
  int current = -1;
  ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
  EXPECT_EQ(current, 2);
}

TEST(Machine, RefusesNamesThatItDoesNotHave) {
  expect_error([] { open_gpus({"cuda:3"}); }, {"cuda:3", "cuda:0, cuda:1, cuda:2"});
  expect_error([] { open_gpus({"h1000"}); }, {"h1000", "h100, "});
  expect_error([] { open_gpus({"cuda:0", "h100"}); }, {"cuda:0", "h100"});
  expect_error([] { open_gpus({"h100"})->allocate(0, 1); }, {"h100", "description"});
}

TEST(Machine, SaysWhichPrecisionAGpuLacks) {
  EXPECT_EQ(plugin().default_precision({"cuda:0"}), Precision::tf32);
  const ScopedSettings machine({.like = "t4"});
  EXPECT_EQ(plugin().default_precision({"cuda:0"}), Precision::fp32);
  expect_error([] { open_gpus({"cuda:0"}, Precision::bf16); }, {"cuda:0", "bf16", "fp16"});
}

TEST(Machine, DevicesOnOneGpuShareItsFreeMemory) {
  const ScopedSettings machine({.memory_bytes = 10 * kMiB});
  const Memory taken = open_gpus({"cuda:0"})->allocate(0, 2 * kMiB);
  const auto backend = open_gpus({"cuda:0", "cuda:0"});
  EXPECT_EQ(backend->devices()[1].memory_bytes, 4 * kMiB);
  expect_error([&] { backend->allocate(0, 9 * kMiB); }, {"cuda:0", "out of memory", "--memory"});
}

TEST(Streams, WhatHostCodeThrowsReachesTheHostOnce) {
  const auto backend = open_gpus({"cuda:0", "cuda:1"});
  const auto failing = backend->make_stream(0);
  failing->call([] { fail("unreadable image"); });
  expect_error([&] { backend->make_stream(1)->synchronize(); }, {"unreadable image"});
  EXPECT_NO_THROW(failing->synchronize());
}

void expect_copies_arrive(Backend& backend) {
  const DeviceFloats source(backend, 0, {1, 2, 3});
  const DeviceFloats target(backend, 1, {0, 0, 0});
  target.stream().copy(target.data(), 1, source.data(), 0, source.bytes());
  EXPECT_EQ(target.read(), source.read());
}

TEST(Peers, CopiesArriveWithoutPeerAccess) {
  const ScopedSettings machine({.peer_access = false});
  expect_copies_arrive(*open_gpus({"cuda:0", "cuda:2"}));
}

TEST(Peers, DamagedDirectCopiesGoThroughTheHostInstead) {
  const ScopedSettings machine({.direct_copies_are_damaged = true});
  ::testing::internal::CaptureStderr();
  const auto backend = open_gpus({"cuda:0", "cuda:1"});
  EXPECT_NE(::testing::internal::GetCapturedStderr().find("through the host"), std::string::npos);
  EXPECT_FALSE(backend->can_all_reduce({0, 1}));
  expect_copies_arrive(*backend);
}

TEST(Peers, AreAvoidedAtTheUsersWish) {
  const ScopedSettings machine({.copies_between_gpus_hang = true});
  setenv("ORTRAIN_GPU_PEERS", "0", 1);
  const auto backend = open_gpus({"cuda:0", "cuda:1"});
  unsetenv("ORTRAIN_GPU_PEERS");
  EXPECT_FALSE(backend->can_all_reduce({0, 1}));
  expect_copies_arrive(*backend);
}

TEST(Peers, DamagedSumsOfNcclAreRefused) {
  const ScopedSettings machine({.sums_are_damaged = true});
  expect_error([] { open_gpus({"cuda:0", "cuda:1"})->join({.device_count = 2}); }, {"damaged", "ORTRAIN_GPU_PEERS=0"});
}

TEST(Peers, GpusThatCannotCopyAtAllAreRefused) {
  const ScopedSettings machine({.all_copies_between_gpus_are_damaged = true});
  expect_error([] { open_gpus({"cuda:0", "cuda:1"}); }, {"cuda:0 and cuda:1", "damaged"});
}

void reduce_on(const stand_in::Settings& settings, const stand_in::Settings& later, const ScratchFolder& temporary) {
  setenv("TMPDIR", temporary.path().c_str(), 1);
  setenv("ORTRAIN_GPU_TIMEOUT", "1", 1);
  const ScopedSettings machine(settings);
  const auto backend = open_gpus({"cuda:0", "cuda:1"});
  const DeviceFloats a(*backend, 0, {1});
  const DeviceFloats b(*backend, 1, {2});
  const auto reduce = [&] {
    backend->all_reduce({{DType::f32, 1}}, {{0, &a.stream(), {a.data()}}, {1, &b.stream(), {b.data()}}});
  };
  reduce();
  const ScopedSettings changed(later);
  reduce();
  a.read();
}

TEST(AlarmDeathTest, EndsWhatHangsOrFails) {
  const ScratchFolder temporary;
  const auto ended = ::testing::ExitedWithCode(1);
  EXPECT_EXIT(reduce_on({.copies_between_gpus_hang = true}, {}, temporary), ended,
              "the test of copies between GPUs has not ended after 1 s");
  EXPECT_EXIT(reduce_on({.connecting_hangs = true}, {}, temporary), ended, "the connection of the GPUs has not ended");
  EXPECT_EXIT(reduce_on({}, {.collectives_hang = true}, temporary), ended, "cuda:0: a call to CUDA has not ended");
  EXPECT_EXIT(reduce_on({}, {.collectives_hang = true, .collectives_report_errors = true}, temporary), ended,
              "a collective has failed: remote error");
}

TEST(Alarm, LetsHostCodeTakeItsTime) {
  setenv("ORTRAIN_GPU_TIMEOUT", "0.2", 1);
  const auto backend = open_gpus({"cuda:0"});
  unsetenv("ORTRAIN_GPU_TIMEOUT");
  bool has_run = false;
  backend->make_stream(0)->call([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    has_run = true;
  });
  EXPECT_TRUE(has_run);
}

// Threads play the processes: one has two GPUs, and the other the third.
TEST(Processes, ReduceTogether) {
  std::promise<std::string> announcement;
  const auto process = [&](const std::vector<std::string>& names, int first) {
    const auto backend = open_gpus(names);
    backend->join({first, 3, [&](void* data, int64_t bytes) {
                     if (first == 0)
                       return announcement.set_value({static_cast<char*>(data), static_cast<size_t>(bytes)});
                     announcement.get_future().get().copy(static_cast<char*>(data), bytes);
                   }});
    std::vector<DeviceFloats> values;
    std::vector<CollectiveMember> members;
    for (int device = 0; device < std::ssize(names); ++device) {
      values.emplace_back(*backend, device, std::vector<float>{static_cast<float>(1 << (first + device))});
      members.push_back({device, &values.back().stream(), {values.back().data()}});
    }
    backend->all_reduce_world({{DType::f32, 1}}, members);
    return values.back().read().front();
  };
  auto other = std::async(std::launch::async, process, std::vector<std::string>{"cuda:2"}, 2);
  EXPECT_EQ(process({"cuda:0", "cuda:1"}, 0), 7);
  EXPECT_EQ(other.get(), 7);
}

TEST(Autotune, TimesEnginesOnceAndSurvivesADamagedCache) {
  const ScratchFolder cache;
  setenv("ORTRAIN_CACHE", cache.path().c_str(), 1);
  const auto op = std::make_shared<Convolution>(Convolution::Direction::forward, Window(2, {3, 1, 1, 1}), Shape{8, 8});
  const OpCase example{"tuned", op, {random_tensor({1, 8, 8, 16}, 1), random_tensor({16, 3, 3, 16}, 2)}};
  const auto launches_to_plan = [&] {
    const auto backend = plugin().open({"cuda:0"}, {.precision = Precision::tf32, .autotune = true});
    const int64_t before = stand_in::counts().launches;
    backend->make_kernel(0, request_whole(example));
    const int64_t launches = stand_in::counts().launches - before;
    EXPECT_EQ(run_kernel(*backend, request_whole(example), example.inputs).size(), 1);
    return launches;
  };
  EXPECT_GT(launches_to_plan(), 0);
  EXPECT_EQ(launches_to_plan(), 0);
  for (const auto& entry : std::filesystem::recursive_directory_iterator(cache.path())) {
    if (entry.is_regular_file()) std::ofstream(entry.path(), std::ios::app) << " 99";
  }
  EXPECT_GT(launches_to_plan(), 0);
  unsetenv("ORTRAIN_CACHE");
}

}  // namespace
}  // namespace ortrain::testing
