// How a run gets its input, and what is left when it cannot.
#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <mutex>
#include <set>

#include "backends/cpu/backend.h"
#include "compiler/program/itinerary.h"
#include "ops/reduce.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "tests/executor/disguised_backend.h"
#include "tests/executor/steps.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

using Hook = std::function<void(const std::string& input, const Region& region)>;

Feed feed_of(const Step& step, Hook hook) {
  return {[&step, hook = std::move(hook)](const std::string& name, const Region& region, void* elements) {
    hook(name, region);
    const Tensor& input = step.inputs.at(name);
    copy_box(region, input.data(), whole(input.shape()), elements, region, size_of(input.dtype()));
  }};
}

NamedTensors variables_of(Session& session) {
  NamedTensors variables;
  for (const std::string& name : session.variable_names()) variables[name] = session.variable(name);
  return variables;
}

// Sums the rows of each of its inputs into a variable of its own.
Step sums_of(const Shape& shape, int inputs) {
  Step step;
  for (int i = 0; i < inputs; ++i) {
    const std::string name = text("x{}", i);
    const ValueId x = step.graph.add_input(name, {shape}, 0, 1);
    const ValueId sum = step.graph.add(Reduce(Combiner::sum, {0, 1}), {x});
    step.graph.assignments.push_back({step.graph.add_variable(name + "/sum", step.graph.values[sum].type), sum});
    step.inputs[name] = random_tensor(shape, i);
  }
  return step;
}

// The `failing`-th read of the second of three runs fails.
void expect_survives_failure(const Step& step, Backend& backend, const Plan& plan, int failing) {
  const auto variables_after = [&](int runs) {
    Session session(backend, step.variables);
    for (int run = 0; run < runs; ++run) session.run(plan, step.inputs);
    return variables_of(session);
  };
  Session session(backend, step.variables);
  const int64_t sound = session.start(plan, feed_of(step, [](auto&&...) {}));
  std::atomic<int> reads = 0;
  const Feed broken{[&](const std::string& name, const Region&, void*) {
    if (reads++ == failing) fail("cannot read '{}'", name);
  }};
  expect_error([&] { session.start(plan, broken); }, {"cannot read"});
  session.wait(sound);
  EXPECT_TRUE(variables_of(session) == variables_after(1));
  session.run(plan, step.inputs);
  EXPECT_TRUE(variables_of(session) == variables_after(2));
}

TEST(Feed, AFailureLeavesTheVariablesOfTheLastSoundStep) {
  const Step step = unet_step({});
  for (const bool is_host : {true, false}) {
    DisguisedBackend backend(cpu_devices(3), {.delays = true, .shares_host_memory = is_host});
    expect_survives_failure(step, backend, make_plan(step.graph, backend, {Strategy::spatial}), 2);
  }
}

TEST(Feed, AVastInputPassesThroughASmallRingAndMayFailLate) {
  const Step step = sums_of({1, 1280, 4096}, 2);
  DisguisedBackend backend(cpu_devices(1), {.delays = true});
  const Plan plan = make_plan(step.graph, backend, {});
  EXPECT_GT(input_fills(*plan.program)[0].fills.size(), 2 * kInputSlots);
  EXPECT_GT(plan.devices[0].host_bytes, 8 * kMiB);
  EXPECT_LE(plan.devices[0].host_bytes, 16 * kMiB);

  std::atomic<int> reads = 0;
  Session session(backend, {});
  session.wait(session.start(plan, feed_of(step, [&](auto&&...) { ++reads; })));
  const std::span<const float> x = step.inputs.at("x1").floats();
  double column = 0;
  for (size_t i = 7; i < x.size(); i += 4096) column += x[i];
  EXPECT_NEAR(session.variable("x1/sum").at(7), column, 1e-3);
  expect_survives_failure(step, backend, plan, reads - 1);
}

TEST(Feed, SamplesAreReadOnceEachByAsManyThreadsAsWereAllowed) {
  constexpr int kThreads = 3;
  const Step step = sums_of({12, 64, 128}, 1);
  const auto backend = make_cpu_backend({"cpu:0"}, {.threads = kThreads});
  std::mutex mutex;
  std::multiset<std::string> regions;
  std::set<std::thread::id> threads;
  std::latch together(kThreads);
  const auto note = [&](const std::string&, const Region& region) {
    std::unique_lock lock(mutex);
    regions.insert(to_string(region));
    const bool is_new = threads.insert(std::this_thread::get_id()).second;
    lock.unlock();
    if (is_new) together.arrive_and_wait();
  };
  Session session(*backend, {});
  session.wait(session.start(make_plan(step.graph, *backend, {}), feed_of(step, note)));
  EXPECT_EQ(threads.size(), kThreads);
  EXPECT_EQ(regions.size(), 12);
  for (int64_t i = 0; i < 12; ++i) EXPECT_EQ(regions.count(to_string(Region{{i, i + 1}, {0, 64}, {0, 128}})), 1);
}

TEST(Feed, TheNextInputIsReadWhileARunIsUnderWay) {
  const Step step = unet_step({});
  const auto backend = cpu_devices(1);
  const Plan plan = make_plan(step.graph, *backend, {});
  std::atomic_flag next_is_read;
  Feed first = feed_of(step, [](auto&&...) {});
  first.write = [&](auto&&...) { next_is_read.wait(false); };
  Session session(*backend, step.variables);
  session.start(plan, first);
  EXPECT_EQ(session.start(plan, feed_of(step, [](auto&&...) {})), 2);
  next_is_read.test_and_set();
  next_is_read.notify_all();
}

TEST(Feed, TheWaitOfAnIdleDeviceIsCounted) {
  const Step step = sums_of({1, 4, 4}, 1);
  const auto backend = cpu_devices(1);
  const Plan plan = make_plan(step.graph, *backend, {});
  Session session(*backend, {});
  EXPECT_EQ(session.seconds_waited_for_input(), 0);
  const auto dawdle = [](auto&&...) { std::this_thread::sleep_for(std::chrono::milliseconds(200)); };
  session.wait(session.start(plan, feed_of(step, dawdle)));
  EXPECT_GT(session.seconds_waited_for_input(), 0.02);
}

TEST(Feed, AFailingWriteIsReportedAndSpoilsNothing) {
  const Step step = unet_step({});
  const auto backend = cpu_devices(2);
  const Plan plan = make_plan(step.graph, *backend, {});
  Feed feed = feed_of(step, [](auto&&...) {});
  feed.write = [](auto&&...) { fail("the disk is full"); };
  Session session(*backend, step.variables);
  const int64_t run = session.start(plan, feed);
  expect_error([&] { session.wait(run); }, {"disk is full"});
  EXPECT_FALSE(variables_of(session).empty());
}

TEST(Feed, AFailingDeviceMakesTheVariablesUnreadable) {
  const Step step = sums_of({1, 4, 4}, 1);
  const auto backend = cpu_devices(1);
  Session session(*backend, {});
  std::atomic_flag has_failed;
  const std::unique_ptr<Stream> stream = backend->make_stream(0);
  stream->call([] { fail("a spill file is gone"); });
  stream->call([&] { has_failed.test_and_set(), has_failed.notify_all(); });
  has_failed.wait(false);
  expect_error([&] { session.run(make_plan(step.graph, *backend, {}), step.inputs); }, {"spill file"});
  expect_error([&] { session.variable("x0/sum"); }, {"cannot be trusted", "spill file"});
}

}  // namespace
}  // namespace ortrain::testing
