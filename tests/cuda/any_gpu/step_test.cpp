// Whole training steps against the CPU.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <sstream>

#include "backends/cpu/backend.h"
#include "compiler/program/program.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "tests/cuda/any_gpu/steps.h"
#include "tests/cuda/gpus.h"
#include "tests/executor/steps.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

// Relative, on the loss and on the change of all weights. Rounding tips a share of the ReLUs and maxima that is about
// its own size, which moves the gradient by the square root of that. Smooth networks are held tighter.
struct Tolerance {
  double loss;
  double change;
  double smooth_change;
};

Tolerance tolerance(Precision precision) {
  const std::map<Precision, Tolerance> all{{Precision::fp32, {1e-5, 5e-3, 2e-4}},
                                           {Precision::tf32, {1e-3, 0.15, 5e-3}},
                                           {Precision::bf16, {5e-3, 0.3, 3e-2}},
                                           {Precision::fp16, {1e-3, 0.15, 5e-3}}};
  return all.at(precision);
}

Tensor changes_in(const NamedTensors& outcome) {
  std::vector<float> changes;
  for (const auto& [name, tensor] : outcome) {
    for (int64_t i = 0; i < tensor.size() && name != "loss"; ++i) changes.push_back(static_cast<float>(tensor.at(i)));
  }
  return {{std::ssize(changes)}, changes};
}

double root_mean_square(const Tensor& tensor, const Tensor& less) {
  double sum = 0;
  for (int64_t i = 0; i < tensor.size(); ++i) sum += std::pow(tensor.at(i) - less.at(i), 2);
  return std::sqrt(sum / static_cast<double>(tensor.size()));
}

// The names of the tensors that are off by more than twice the tolerance of all. A gradient that cancels to nearly
// nothing keeps little accuracy, and is measured by a tenth of the usual change instead.
std::string tensors_off(const NamedTensors& got, const NamedTensors& expected, double tolerance) {
  const auto size = [](const Tensor& tensor) { return root_mean_square(tensor, Tensor(tensor.shape())); };
  const double least = size(changes_in(expected)) / 10;
  std::string names;
  for (const auto& [name, tensor] : expected) {
    const double error = root_mean_square(got.at(name), tensor) / std::max(size(tensor), least);
    if (!(error <= 2 * tolerance)) names += text("{} by {:.1e}; ", name, error);
  }
  return names;
}

void expect_close(const StepResult& got, const StepResult& expected, Precision precision) {
  const double error = relative_error(changes_in(got.changes), changes_in(expected.changes));
  ::testing::Test::RecordProperty(
      "report", text("loss off by {:.1e}, update by {:.1e}", std::abs(got.loss / expected.loss - 1), error));
  EXPECT_NEAR(got.loss / expected.loss, 1, tolerance(precision).loss);
  EXPECT_LE(error, tolerance(precision).change);
  EXPECT_EQ(tensors_off(got.changes, expected.changes, tolerance(precision).change), "");
}

void expect_matches_cpu(const UNetStep& step, Backend& gpus, const PlanOptions& options) {
  const auto cpu = make_cpu_backend({"cpu:0"}, {.direct_convolutions = true, .threads = 1});
  expect_close(step.run(gpus, make_plan(step.graph(), gpus, options)),
               step.run(*cpu, make_plan(step.graph(), *cpu, {})), gpus.options().precision);
}

// Three GPUs where there are so many; otherwise some of the devices share one.
std::vector<std::string> three_devices() {
  const std::vector<std::string> gpus = all_gpus();
  return {gpus[0], gpus[1 % gpus.size()], gpus[2 % gpus.size()]};
}

UNetStep small_step() { return {{.depth = 2, .filters = 8}, 4, {28, 16}}; }

TEST(Tolerances, LetNoMissingGradientPass) {
  const auto cpu = make_cpu_backend({"cpu:0"}, {});
  const UNetStep step = small_step();
  const NamedTensors expected = step.run(*cpu, make_plan(step.graph(), *cpu, {})).changes;
  for (const auto& [name, change] : expected) {
    NamedTensors without = expected;
    without[name] = Tensor(change.shape());
    EXPECT_NE(tensors_off(without, expected, tolerance(Precision::tf32).change), "") << name;
  }
}

using Steps = InEachPrecision;
ORTRAIN_IN_EACH_PRECISION(Steps);

TEST_P(Steps, OnOneDevice) { expect_matches_cpu(small_step(), *open_gpus({all_gpus().front()}, GetParam()), {}); }

TEST_P(Steps, BySamples) {
  expect_matches_cpu(small_step(), *open_gpus(three_devices(), GetParam()), {.strategy = Strategy::data});
}

TEST_P(Steps, ByRows) {
  expect_matches_cpu(small_step(), *open_gpus(three_devices(), GetParam()), {.strategy = Strategy::spatial});
}

TEST_P(Steps, OfRandomSmoothNetworks) {
  const auto gpus = open_gpus(three_devices(), GetParam());
  for (uint64_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    const Step step = random_step(seed, GetParam() == Precision::fp32);
    const Plan plan = make_plan(step.graph, *gpus, {.strategy = seed % 2 == 0 ? Strategy::spatial : Strategy::data});
    const NamedTensors got = outcome(step, *gpus, plan);
    const NamedTensors expected = plain_outcome(step);
    EXPECT_LE(relative_error(changes_in(got), changes_in(expected)), tolerance(GetParam()).smooth_change);
    EXPECT_EQ(tensors_off(got, expected, 8 * tolerance(GetParam()).smooth_change), "");
  }
}

using StepsOfAllKinds = InEachPrecision;
ORTRAIN_IN_TWO_PRECISIONS(StepsOfAllKinds);

TEST_P(StepsOfAllKinds, ByLayers) {
  expect_matches_cpu(small_step(), *open_gpus(three_devices(), GetParam()), {.strategy = Strategy::layers});
}

TEST_P(StepsOfAllKinds, ThreeDevicesOnOneGpu) {
  const std::vector<std::string> names(3, all_gpus().front());
  expect_matches_cpu(small_step(), *open_gpus(names, GetParam()), {.strategy = Strategy::spatial});
}

TEST_P(StepsOfAllKinds, WithinHalfTheMemory) {
  const UNetStep step({.depth = 1, .filters = 8}, 1, {192, 64});
  const auto gpus = open_gpus(three_devices(), GetParam());
  PlanOptions options{.strategy = Strategy::spatial};
  options.memory = {make_plan(step.graph(), *gpus, options).devices.front().planned_bytes / 2};
  expect_matches_cpu(step, *gpus, options);
}

TEST_P(StepsOfAllKinds, OnAMeshOfRowsAndColumns) {
  std::vector<std::string> names = three_devices();
  names.push_back(all_gpus()[3 % all_gpus().size()]);
  expect_matches_cpu(small_step(), *open_gpus(names, GetParam()), {.mesh = {2, 2}});
}

TEST_P(StepsOfAllKinds, InLoopsOverTiles) {
  const UNetStep step({.depth = 1, .filters = 8, .upsampling = UNetOptions::Upsampling::linear, .dropout = 0.2F}, 1,
                      {64, 48});
  const std::vector<std::string> names = three_devices();
  const auto gpus = open_gpus({names[0], names[1]}, GetParam());
  // Some values wait in the host's memory, and the rest on disk.
  PlanOptions options{.memory = {1}, .host_memory = 128 * kKiB, .mesh = {1, 2}};
  options.memory = {
      std::ranges::max(make_plan(step.graph(), *gpus, options).devices, {}, &DevicePlan::planned_bytes).planned_bytes};
  const DevicePlan planned = make_plan(step.graph(), *gpus, options).devices[0];
  EXPECT_TRUE(planned.tiles > 1 && planned.disk_bytes > 0);
  expect_matches_cpu(step, *gpus, options);
}

TEST_P(StepsOfAllKinds, WithAttentionDropoutAndClasses) {
  const UNetStep step({.channels = 3,
                       .classes = 3,
                       .depth = 1,
                       .filters = 12,
                       .normalization = UNetOptions::Normalization::instance,
                       .upsampling = UNetOptions::Upsampling::linear,
                       .dropout = 0.2F,
                       .attention = true},
                      2, {20, 12}, "ce+dice");
  expect_matches_cpu(step, *open_gpus(three_devices(), GetParam()), {.strategy = Strategy::spatial});
}

TEST_P(StepsOfAllKinds, OnVolumesWithBiasesAndCroppedSkips) {
  const UNetStep step({.depth = 1,
                       .filters = 4,
                       .dimensions = 3,
                       .normalization = UNetOptions::Normalization::none,
                       .upsampling = UNetOptions::Upsampling::nearest,
                       .padded = false},
                      1, {22, 18, 18});
  expect_matches_cpu(step, *open_gpus(three_devices(), GetParam()), {.strategy = Strategy::spatial});
}

// These report figures, and take the reference U-Net at ORTRAIN_MEASURED_SIZE, as in "16 512 512", if that is set.
class Measured : public NeedsGpu {
 protected:
  static UNetStep step() {
    const char* given = std::getenv("ORTRAIN_MEASURED_SIZE");
    if (given == nullptr) return small_step();
    int64_t batch = 0;
    Shape size(2);
    std::istringstream(given) >> batch >> size[0] >> size[1];
    return {{}, batch, size};
  }

  static std::unique_ptr<Backend> open(int devices = 1) {
    const std::vector<std::string> names(devices, all_gpus().front());
    const bool has_bf16 = plugin().default_precision(names) == Precision::tf32;
    return open_gpus(names, has_bf16 ? Precision::bf16 : Precision::fp16);
  }
};

TEST_F(Measured, MemoryIsAsPlanned) {
  constexpr int64_t kForTheLibraries = kGiB;  // Their handles, and the code of the engines that they load.
  const UNetStep measured = step();
  const auto gpu = open();
  const Plan plan = make_plan(measured.graph(), *gpu, {});
  Session session(*gpu, measured.variables());
  session.run(plan, measured.inputs());
  const int64_t taken = gpu->devices().front().memory_bytes - open()->devices().front().memory_bytes;
  const int64_t planned = plan.devices.front().planned_bytes;
  RecordProperty("report", text("planned {}, by the driver {}", format_bytes(planned), format_bytes(taken)));
  EXPECT_GE(taken, planned);
  EXPECT_LE(taken, planned + kForTheLibraries);
}

// Large tensors get other engines than small ones, and the CPU is too slow to check them; other shapes can.
TEST_F(Measured, BandsAgreeWithTheWhole) {
  const UNetStep measured = step();
  const auto result = [&](int devices) {
    const auto gpus = open(devices);
    return measured.run(*gpus, make_plan(measured.graph(), *gpus, {.strategy = Strategy::spatial}));
  };
  const StepResult whole = result(1);
  EXPECT_TRUE(result(1).changes == whole.changes) << "the same step twice gives other bits";
  expect_close(result(3), whole, Precision::bf16);
}

TEST_F(Measured, TimeByKernel) {
  const UNetStep measured = step();
  const auto gpu = open();
  const Plan plan = make_plan(measured.graph(), *gpu, {});
  const NamedTensors inputs = measured.inputs();
  const Feed feed{[&](const std::string& name, const Region& region, void* elements) {
                    const Tensor& input = inputs.at(name);
                    copy_box(region, input.data(), whole(input.shape()), elements, region, size_of(input.dtype()));
                  },
                  [](const std::string&, const Region&, const void*) {}};
  Session session(*gpu, measured.variables());
  session.run(plan, inputs);
  const std::vector<Timing> timings = session.run_timed(plan, feed);
  struct Total {
    double seconds, flops, bytes;
  };
  std::map<std::string, Total> totals;
  for (size_t i = 0; i < timings.size(); ++i) {
    if (const auto* launch = plan.program->instructions[i].as<Launch>()) {
      Total& total = totals[launch->op->name()];
      total.seconds += timings[i].end - timings[i].begin;
      total.flops += launch->flops;
      total.bytes += static_cast<double>(launch->bytes_moved);
    }
  }
  std::string report;
  for (const auto& [name, total] : totals) {
    report += text("{:<26}{:9.3f} ms{:8.1f} TFLOP/s{:8.0f} GB/s\n", name, 1e3 * total.seconds,
                   total.flops / total.seconds / 1e12, total.bytes / total.seconds / 1e9);
  }
  RecordProperty("report", report);
  EXPECT_GT(totals.at("Convolution").seconds, 0);
}

}  // namespace
}  // namespace ortrain::testing
