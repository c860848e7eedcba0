// What a step is made of. The plans for described GPUs come from the real cuDNN.

#include <algorithm>

#include "compiler/graph/precision.h"
#include "compiler/program/program.h"
#include "ops/attention.h"
#include "ops/convolution.h"
#include "ops/elementwise.h"
#include "ops/grid_sample.h"
#include "ops/layer_normalize.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "ops/update.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "tests/cuda/any_gpu/steps.h"
#include "tests/cuda/gpus.h"
#include "tests/cuda/stand_in/control.h"

namespace ortrain::testing {
namespace {

// 2960x5258, padded to a size that the reference U-Net takes.
constexpr int64_t kHeight = 2960;
constexpr int64_t kWidth = 5264;

bool uses_tensor_cores(const Kernel& kernel) { return kernel.name().find("tensor cores") != std::string::npos; }

struct Costs {
  int64_t launches = 0;
  int64_t bytes = 0;
  int64_t largest_workspace = 0;
  std::map<std::string, int> ops;
};

Costs expect_tensor_cores(const Plan& plan) {
  Costs costs;
  for (const Instruction& instruction : plan.program->instructions) {
    const auto* launch = instruction.as<Launch>();
    if (launch == nullptr) continue;
    EXPECT_TRUE(launch->op->is_cheap() || launch->kernel->name().starts_with("thin") ||
                uses_tensor_cores(*launch->kernel))
        << instruction.layer << ": " << launch->op->describe() << " by " << launch->kernel->name();
    costs.launches += launch->kernel->launches();
    costs.bytes += launch->bytes_moved + launch->kernel->extra_bytes();
    costs.largest_workspace = std::max(costs.largest_workspace, launch->kernel->workspace_bytes());
    ++costs.ops[launch->op->name()];
  }
  return costs;
}

TEST(ReferencePlan, OnOneH100) {
  const UNetStep step({}, 1, {kHeight, kWidth}, "bce", OptimizerKind::adam);
  const Plan plan = make_plan(step.graph(), *open_gpus({"h100"}, Precision::bf16), {});
  Costs costs = expect_tensor_cores(plan);
  const int64_t per_pixel = costs.bytes / (kHeight * kWidth);
  RecordProperty("report", text("{} launches, {} bytes moved a pixel, {} planned", costs.launches, per_pixel,
                                format_bytes(plan.devices.front().planned_bytes)));
  EXPECT_TRUE(plan.fits);
  EXPECT_LE(plan.devices.front().planned_bytes, 12 * kGiB);
  EXPECT_LE(costs.launches, 420);
  EXPECT_LE(per_pixel, 8900);
  EXPECT_LE(costs.largest_workspace, 300 * kMiB);
  EXPECT_EQ(costs.ops["Update"], 1);
  EXPECT_EQ(costs.ops["Transpose"] + costs.ops["Concat"], 0);
}

TEST(ReferencePlan, MovesFewerBytesThanCompiledPyTorch) {
  const UNetStep step({}, 16, {512, 512}, "bce", OptimizerKind::adam);
  const Plan plan = make_plan(step.graph(), *open_gpus({"h100"}, Precision::bf16), {});
  const Costs costs = expect_tensor_cores(plan);
  RecordProperty("report", text("{} launches, {} bytes", costs.launches, plan.devices.front().moved_bytes));
  EXPECT_GE(plan.devices.front().moved_bytes, costs.bytes);
  EXPECT_LE(plan.devices.front().moved_bytes, 37.3e9);
  EXPECT_LE(costs.launches, 330);
}

// On tokens of [2, 4096, 64], between two linear layers, forward and backward. Gives the bytes that the op's kernels
// move as a multiple of such a tensor's in bf16, and checks that they are given narrow operands.
double passes_of(const std::string& op, const std::function<ValueId(Graph&, ValueId)>& layer,
                 int64_t* workspace = nullptr) {
  const Shape shape{2, 4096, 64};
  Graph graph;
  const ValueId weight = graph.add_variable("weight", {{64, 1, 64}});
  const Convolution linear(Convolution::Direction::forward, Window(1), {shape[1]});
  const ValueId x = graph.add(linear, {graph.add_input("x", {shape}, 0, 1), weight});
  const ValueId loss = sum_all(graph, graph.add(linear, {layer(graph, x), weight}));
  graph.outputs = {{"loss", loss}, {"gradient", differentiate(graph, loss, {weight}).front()}};
  const Plan plan = make_plan(graph, *open_gpus({"h100"}, Precision::bf16), {});
  int64_t bytes = 0;
  for (const Instruction& instruction : plan.program->instructions) {
    const auto* launch = instruction.as<Launch>();
    if (launch == nullptr || !launch->op->name().starts_with(op)) continue;
    EXPECT_EQ(launch->outputs[0].bytes, 2 * element_count(shape)) << launch->op->describe();
    bytes += launch->bytes_moved + launch->kernel->extra_bytes();
    if (workspace != nullptr) *workspace = std::max(*workspace, launch->kernel->workspace_bytes());
  }
  return static_cast<double>(bytes) / static_cast<double>(2 * element_count(shape));
}

TEST(Primitives, LayerNormalizationTakesFewNarrowPasses) {
  const double passes = passes_of("LayerNormalize", [](Graph& graph, ValueId x) {
    return graph.add(LayerNormalize(1e-5F, true),
                     {x, graph.add_variable("gamma", {{64}}), graph.add_variable("beta", {{64}})});
  });
  // Two to make it, two to make it again, and five for the gradients.
  EXPECT_GE(passes, 7);
  EXPECT_LE(passes, 9.5);
}

TEST(Primitives, AMatrixProductIsNarrow) {
  const double passes = passes_of("MatMul", [](Graph& graph, ValueId x) {
    return graph.add(MatMul(false, false), {x, graph.add_variable("matrix", {{1, 64, 64}})});
  });
  EXPECT_GE(passes, 4);
  EXPECT_LE(passes, 4.2);
}

TEST(Primitives, GridSampleNarrowsTheImageButNeverTheGrid) {
  const Shape shape{2, 64, 64, 64};
  Graph graph;
  const Convolution linear(Convolution::Direction::forward, Window(2), {64, 64});
  const std::vector<ValueId> weights{graph.add_variable("weight", {{64, 1, 1, 64}}),
                                     graph.add_variable("flow", {{2, 1, 1, 64}})};
  const ValueId x = graph.add(linear, {graph.add_input("x", {shape}, 0, 1), weights[0]});
  const ValueId warped = graph.add(GridSample({}), {x, graph.add(linear, {x, weights[1]})});
  const ValueId loss = sum_all(graph, graph.add(linear, {warped, weights[0]}));
  const std::vector<ValueId> gradients = differentiate(graph, loss, weights);
  graph.outputs = {{"loss", loss}, {"of weight", gradients[0]}, {"of flow", gradients[1]}};
  const Plan plan = make_plan(graph, *open_gpus({"h100"}, Precision::bf16), {});
  int64_t bytes = 0;
  for (const Instruction& instruction : plan.program->instructions) {
    const auto* launch = instruction.as<Launch>();
    if (launch == nullptr || !launch->op->name().starts_with("GridSample")) continue;
    EXPECT_EQ(launch->inputs[0].bytes, 2 * element_count(shape)) << launch->op->describe();
    EXPECT_EQ(launch->inputs[1].bytes, 4 * element_count({2, 64, 64, 2})) << launch->op->describe();
    bytes += launch->bytes_moved + launch->kernel->extra_bytes();
  }
  // Two narrow passes each to make it, to make it again and for the grid's gradient, and twenty for the image's.
  EXPECT_GE(bytes, 24 * 2 * element_count(shape));
  EXPECT_LE(bytes, 27 * 2 * element_count(shape));
}

TEST(Primitives, AttentionHoldsOnlyABlockOfItsScores) {
  int64_t workspace = 0;
  const auto attend = [](Graph& graph, ValueId x) {
    const ValueId heads = reshape(graph, x, {2, 4096, 8, 8});
    const ValueId keys = graph.add_constant(Tensor::filled({2, 4096, 8, 8}, 1));
    return reshape(graph, graph.add(Attention(1), {heads, keys, keys}), graph.shape(x));
  };
  // For each score, a float and a narrow weight are written and read: once forward, and twice backward. The rest
  // is the keys, which each block reads.
  constexpr double kScoresPerElement = 4096 / 8.0;
  EXPECT_LE(passes_of("Attention", attend, &workspace), 19 * kScoresPerElement);
  EXPECT_LE(workspace, 170 * kMiB) << "all the scores are 1 GiB";
}

TEST(ReferencePlan, NoKernelWaitsForAResultToReachTheHost) {
  const UNetStep step({}, 16, {512, 512}, "bce", OptimizerKind::adam);
  const Plan plan = make_plan(step.graph(), *open_gpus({"h100"}, Precision::bf16), {});
  for (const Instruction& instruction : plan.program->instructions) {
    for (const int earlier : instruction.waits) {
      EXPECT_FALSE(instruction.lane == Lane::compute && plan.program->instructions[earlier].lane == Lane::store)
          << instruction.layer;
    }
  }
}

TEST(ReferencePlan, ScalesToEightH100sOnPaper) {
  const auto efficiency = [](int64_t batch, int64_t side, Strategy strategy) {
    const UNetStep step({}, batch, {side, side}, "bce", OptimizerKind::adam);
    const auto gpus = open_gpus(std::vector<std::string>(8, "h100"), Precision::tf32);
    const Plan plan = make_plan(step.graph(), *gpus, {.strategy = strategy});
    return predicted_seconds_alone(step.graph(), *gpus) / (8 * plan.predicted_seconds);
  };
  EXPECT_GE(efficiency(128, 512, Strategy::data), 0.9);
  EXPECT_GE(efficiency(1, 8192, Strategy::spatial), 0.85);
}

TEST(ReferencePlan, OneImageOrVolumeScalesOnPaper) {
  const auto efficiency = [](const UNetStep& step, int count, Precision precision) {
    const auto gpus = open_gpus(std::vector<std::string>(count, "h100"), precision);
    return predicted_seconds_alone(step.graph(), *gpus) /
           (count * make_plan(step.graph(), *gpus, {}).predicted_seconds);
  };
  EXPECT_GE(efficiency({{}, 1, {kHeight, kWidth}, "bce", OptimizerKind::adam}, 8, Precision::bf16), 0.7);
  const UNetStep volume({.dimensions = 3}, 1, {512, 512, 512}, "bce", OptimizerKind::adam);
  EXPECT_GE(efficiency(volume, 64, Precision::tf32), 0.8);
  EXPECT_GE(efficiency(volume, 64, Precision::bf16), 0.55);
}

TEST(ReferencePlan, HalosBetweenDescribedMachinesAreMessagesAsBetweenRealOnes) {
  const UNetStep step({.depth = 1}, 1, {1024, 64}, "bce", OptimizerKind::adam);
  for (const int count : {8, 16}) {
    const Plan plan =
        make_plan(step.graph(), *open_gpus(std::vector<std::string>(count, "h100")), {.mesh = {count, 1}});
    EXPECT_EQ(std::ranges::any_of(plan.program->instructions, &Instruction::as<Exchange>), count > 8);
  }
}

TEST(ReferencePlan, BySamplesLowersTwoMachinesForAll) {
  const UNetStep step({}, 256, {256, 256}, "bce", OptimizerKind::adam);
  const auto gpus = open_gpus(std::vector<std::string>(128, "h100"), Precision::bf16);
  const Plan plan = make_plan(step.graph(), *gpus, {.strategy = Strategy::data});
  EXPECT_EQ(plan.program->twins.size(), 128 - 16);
  EXPECT_EQ(plan.devices[127].planned_bytes, plan.devices[7].planned_bytes);
  EXPECT_EQ(plan.devices[127].box[0], (Range{254, 256}));
  // The all-reduces are those of all 128: a ring sends nearly twice the gradients.
  EXPECT_NEAR(plan.devices[127].sent_bytes / (4 * 7762465.0), 2 * 127 / 128.0, 0.02);
}

TEST(ReferencePlan, ByRowsOnTwoA100s) {
  const UNetStep step({}, 1, {kHeight, kWidth}, "bce", OptimizerKind::adam);
  const Plan plan =
      make_plan(step.graph(), *open_gpus({"a100", "a100"}, Precision::tf32), {.strategy = Strategy::spatial});
  EXPECT_TRUE(plan.fits);
  EXPECT_EQ(expect_tensor_cores(plan).ops["Update"], 2);
}

KernelRequest convolution_of(const Shape& x, DType dtype) {
  const Shape extents(x.begin() + 1, x.end() - 1);
  const auto op =
      std::make_shared<Convolution>(Convolution::Direction::forward, Window(extents.size(), {3, 1, 1, 1}), extents);
  Signature signature{{{x, dtype}, {activation_shape(x.back(), Shape(extents.size(), 3), x.back()), dtype}}};
  signature.outputs = op->infer(signature.inputs);
  const Domain domain = op->domain(signature);
  return request_part(op, signature, domain, whole(domain.extents));
}

TEST(Convolutions, AreCutBelowTheSizeAtWhichCudnnGivesUpTensorCores) {
  const auto h100 = open_gpus({"h100"}, Precision::bf16);
  const auto rows = h100->make_kernel(0, convolution_of({1, kHeight, kWidth, 192}, DType::bf16));
  EXPECT_TRUE(rows->name().ends_with("tensor cores, 2 pieces")) << rows->name();
  EXPECT_LE(rows->workspace_bytes(), 16 * kMiB);
  // Even one slice of this volume is too large.
  EXPECT_TRUE(uses_tensor_cores(*h100->make_kernel(0, convolution_of({1, 2, 8192, 8192, 32}, DType::bf16))));
}

TEST(Convolutions, KeepToAWorkspaceLimitAndToTensorCores) {
  KernelRequest request = convolution_of({1, 2048, 2048, 30}, DType::bf16);
  request.workspace_limit = 20 * kMiB;
  const auto kernel = open_gpus({"h100"}, Precision::bf16)->make_kernel(0, request);
  EXPECT_LE(kernel->workspace_bytes(), request.workspace_limit);
  EXPECT_TRUE(uses_tensor_cores(*kernel));
}

TEST(Convolutions, ArePlannedForEveryDescribedGpuInEveryPrecision) {
  for (const std::string& name : plugin().described_names()) {
    for (const Precision precision : std::vector(open_gpus({name})->devices().front().precisions)) {
      const std::map<Precision, DType> types{{Precision::bf16, DType::bf16}, {Precision::fp16, DType::f16}};
      const DType dtype = types.contains(precision) ? types.at(precision) : DType::f32;
      const auto kernel = open_gpus({name}, precision)->make_kernel(0, convolution_of({2, 256, 256, 64}, dtype));
      EXPECT_EQ(uses_tensor_cores(*kernel), precision != Precision::fp32) << name << " in " << name_of(precision);
    }
  }
}

TEST(MixedPrecision, NarrowsActivationsAndNothingThatIsKeptOrSummed) {
  const UNetStep step({.depth = 1, .filters = 8}, 2, {8, 8});
  const Graph graph = narrow_activations(step.graph(), Precision::bf16);
  std::vector<DType> results;
  for (const Node& node : graph.nodes) {
    if (const auto* convolution = node.as<Convolution>()) {
      EXPECT_EQ(graph.dtype(node.inputs[convolution->weight_input()]), DType::bf16);
      if (node.phase == Phase::forward) results.push_back(graph.dtype(node.outputs[0]));
    }
    const Domain domain = node.op->domain(graph.signature(node));
    for (int i = 0; i < std::ssize(node.outputs); ++i) {
      const bool is_sum = is_partial(domain, i, Region(domain.extents.size(), {0, 1}));
      EXPECT_FALSE((is_sum || node.as<Update>()) && graph.dtype(node.outputs[i]) == DType::bf16) << node.op->describe();
    }
  }
  EXPECT_EQ(std::count(results.begin(), results.end(), DType::bf16), results.size() - 1);
  EXPECT_EQ(results.back(), DType::f32) << "the logits";
  for (const Value& value : graph.values)
    EXPECT_TRUE(value.kind == ValueKind::computed || value.type.dtype != DType::bf16);
  EXPECT_EQ(to_string(narrow_activations(step.graph(), Precision::tf32)), to_string(step.graph()));
}

TEST(AStep, AllocatesNothingAndNeverWaitsForAGpu) {
  const UNetStep step({.depth = 1, .filters = 8}, 2, {12, 8});
  const auto gpus = open_gpus({"cuda:0", "cuda:1"}, Precision::bf16);
  const Plan plan = make_plan(step.graph(), *gpus, {.strategy = Strategy::spatial});
  Session session(*gpus, step.variables());
  for (int run = 0; run < 2; ++run) session.run(plan, step.inputs());
  const Feed feed{[](const std::string&, const Region&, void*) {},
                  [](const std::string&, const Region&, const void*) {}};
  const stand_in::Counts before = stand_in::counts();
  session.start(plan, feed);
  const stand_in::Counts after = stand_in::counts();
  EXPECT_GT(after.nccl_calls, before.nccl_calls);
  EXPECT_EQ(after.allocations, before.allocations);
  EXPECT_EQ(after.host_waits, before.host_waits);
}

}  // namespace
}  // namespace ortrain::testing
