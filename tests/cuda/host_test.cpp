// What the host does for a step: graphs, threads, and how many calls.
#include "backends/cuda/stream.h"
#include "tests/cuda/any_gpu/steps.h"
#include "tests/cuda/gpus.h"
#include "tests/cuda/stand_in/control.h"
#include "tests/cuda/trials.h"

namespace ortrain::testing {
namespace {

UNetStep tiny_step() { return {{.depth = 1, .filters = 8}, 3, {12, 8}}; }

TEST(HostCalls, AreThoseThatThePlanCounts) {
  const UNetStep step = tiny_step();
  const NamedTensors inputs = step.inputs();
  for (const auto& [count, strategy] : {std::pair{1, Strategy::data}, std::pair{3, Strategy::data},
                                        std::pair{3, Strategy::spatial}, std::pair{2, Strategy::layers}}) {
    SCOPED_TRACE(text("{} on {}", name_of(strategy), count));
    std::vector<std::string> names = all_gpus();
    names.resize(count);
    const auto gpus = open_gpus(names, Precision::bf16);
    const Plan plan = make_plan(step.graph(), *gpus, {.strategy = strategy});
    Session session(*gpus, step.variables());
    for (int run = 0; run < 2; ++run) session.run(plan, inputs);
    stand_in::Counts before = stand_in::counts();
    session.run(plan, inputs);
    stand_in::Counts after = stand_in::counts();
    EXPECT_GT(after.replays, before.replays);
    for (int gpu = 0; gpu < count; ++gpu)
      EXPECT_EQ(after.host_calls[gpu] - before.host_calls[gpu], plan.devices[gpu].host_calls);
  }
}

TEST(HostCalls, AreFewForTheReferenceStep) {
  for (const auto& [count, most] : {std::pair{1, 30}, std::pair{8, 220}}) {
    const UNetStep step({}, int64_t{16} * count, {512, 512}, "bce", OptimizerKind::adam);
    const auto gpus = open_gpus(std::vector<std::string>(count, "h100"), Precision::bf16);
    EXPECT_LE(make_plan(step.graph(), *gpus, {.strategy = Strategy::data}).devices[0].host_calls, most);
  }
}

TEST(Threads, OneIssuesTheFirstRunAndThenEachGpuHasItsOwn) {
  const UNetStep step = tiny_step();
  const auto gpus = open_gpus(all_gpus());
  const Plan plan = make_plan(step.graph(), *gpus, {.strategy = Strategy::data});
  Session session(*gpus, step.variables());
  const auto callers = [&] {
    session.run(plan, step.inputs());
    std::set<std::thread::id> threads;
    for (const auto& [gpu, thread] : stand_in::counts().last_caller) threads.insert(thread);
    return threads.size();
  };
  EXPECT_EQ(callers(), 1);
  EXPECT_EQ(callers(), 3);
}

// The weights after two steps, and what was printed meanwhile.
std::pair<NamedTensors, std::string> outcome_on(const stand_in::Settings& settings) {
  const stand_in::ScopedSettings machine(settings);
  const UNetStep step = tiny_step();
  const auto gpus = open_gpus({"cuda:0", "cuda:1"}, Precision::bf16);
  ::testing::internal::CaptureStderr();
  const StepResult result = step.run(*gpus, make_plan(step.graph(), *gpus, {.strategy = Strategy::spatial}));
  return {result.changes, ::testing::internal::GetCapturedStderr()};
}

TEST(Graphs, GiveTheBitsOfLaunchesAndAreTriedOnce) {
  const auto [launched, warning] = outcome_on({.captures = false});
  EXPECT_NE(warning.find("cannot be captured"), std::string::npos) << warning;
  const ScopedTrials trials;
  Shape replays;
  for (int start = 0; start < 2; ++start) {
    const int64_t before = stand_in::counts().replays;
    EXPECT_TRUE(outcome_on({}) == std::pair(launched, std::string()));
    replays.push_back(stand_in::counts().replays - before);
  }
  EXPECT_EQ(replays[0], 2 * replays[1]);
}

TEST(Graphs, ThatDifferFromLaunchesAreNotUsed) {
  const NamedTensors expected = outcome_on({}).first;
  const ScopedTrials trials;
  const auto [got, warning] = outcome_on({.graphs_lose_a_launch = true});
  EXPECT_NE(warning.find("other results"), std::string::npos) << warning;
  EXPECT_TRUE(got == expected);
}

class Capture : public ::testing::Test {
 protected:
  void copy() { target.stream().copy(target.data(), 0, source.data(), 0, source.bytes()); }

  std::unique_ptr<GpuBackend> backend = open_gpus({"cuda:0", "cuda:1"});
  DeviceFloats source{*backend, 0, {1, 2}};
  DeviceFloats target{*backend, 0, {0, 0}};
  DeviceFloats remote{*backend, 1, {3, 4}};
};

TEST_F(Capture, RunsNothingUntilItIsReplayedAndThenOnWhatTheMemoryHolds) {
  const std::unique_ptr<Recording> recording = target.stream().capture([&] { copy(); });
  EXPECT_EQ(target.read(), (std::vector<float>{0, 0}));
  source.stream().copy(source.data(), 0, remote.data(), 1, source.bytes());
  expect_error([&] { recording->replay(); }, {"no event between them"});
  source.stream().synchronize();
  recording->replay();
  EXPECT_EQ(target.read(), (std::vector<float>{3, 4}));
}

TEST_F(Capture, IsSpoiltByWhatCudaForbidsOrAReplayCouldNotRepeat) {
  Stream& stream = target.stream();
  const std::unique_ptr<Event> event = backend->make_event(0, false);
  const std::vector<float> pageable(2);
  const std::vector<std::function<void()>> breaches{
      [&] { backend->allocate(0, 4); },
      [&] { stream.synchronize(); },
      [&] { stream.wait(*event); },
      [&] { stream.record(*event); },
      [&] { stream.call([] {}); },
      [&] { stream.copy(target.data(), 0, pageable.data(), kHost, 8); },
      [&] { stream.copy(target.data(), 0, remote.data(), 1, 8); },
      [&] { stream.capture([] {}); },
  };
  for (size_t i = 0; i < breaches.size(); ++i) EXPECT_EQ(stream.capture([&] { copy(), breaches[i](); }), nullptr) << i;
  EXPECT_EQ(target.read(), (std::vector<float>{0, 0}));
}

}  // namespace
}  // namespace ortrain::testing
