// Every primitive in every fused form against its definition.
#include <cmath>

#include "ops/convolution.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/normalize.h"
#include "ops/reduce.h"
#include "ops/update.h"
#include "tests/cuda/gpus.h"
#include "tests/ops/driver.h"
#include "tests/ops/reference.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

// On the relative error of one kernel, in the L2 norm, given operands that its type holds exactly.
double tolerance(Precision precision) {
  if (precision == Precision::fp32) return 2e-5;
  return precision == Precision::bf16 ? 1.6e-2 : 2e-3;
}

bool multiplies(const Op& op) { return !op.is_cheap(); }

// The case with its activations and weights narrow. Parameters of one number a channel stay f32, as in a real graph.
OpCase narrowed(OpCase example, Precision precision) {
  if (precision != Precision::bf16 && precision != Precision::fp16) return example;
  if (dynamic_cast<const Update*>(example.op.get()) != nullptr || example.op->name() == "Cast") return example;
  const bool all_alike = example.op->name() == "Concat";
  for (size_t i = 0; i < example.inputs.size(); ++i) {
    Tensor& input = example.inputs[i];
    const Shape& shape = input.shape();
    const bool by_channel = shape.size() < 2 || input.size() == shape.front() * shape.back();
    if (input.dtype() == DType::f32 && (i == 0 || all_alike || !by_channel)) {
      input = input.converted(precision == Precision::bf16 ? DType::bf16 : DType::f16);
    }
  }
  return example;
}

std::vector<OpCase> cases_for(Precision precision) {
  constexpr double kMostFlops = 1.2e7;  // Larger cases are there for the CPU's blocking, and only repeat these forms.
  std::vector<OpCase> cases;
  for (const OpCase& example : op_cases()) {
    if (example.op->flops(example.signature()) > kMostFlops) continue;
    if (precision != Precision::tf32 || multiplies(*example.op)) cases.push_back(narrowed(example, precision));
  }
  return cases;
}

template <typename T>
OpCase case_of(const T& op, std::vector<Tensor> inputs) {
  return {op.name(), std::make_shared<const T>(op), std::move(inputs)};
}

using KernelLimits = NeedsGpu;
using Kernels = InEachPrecision;
ORTRAIN_IN_EACH_PRECISION(Kernels);

TEST_P(Kernels, MatchTheReference) {
  const auto backend = open_gpus({all_gpus().front()}, GetParam());
  for (const OpCase& example : cases_for(GetParam())) {
    EXPECT_NO_THROW(expect_matches_reference(*backend, example, tolerance(GetParam()))) << example.name;
  }
}

using KernelParts = InEachPrecision;
ORTRAIN_IN_TWO_PRECISIONS(KernelParts);

TEST_P(KernelParts, MatchTheWhole) {
  const auto backend = open_gpus({all_gpus().front()}, GetParam());
  for (const OpCase& example : cases_for(GetParam())) {
    EXPECT_NO_THROW(expect_parts_match_whole(*backend, example, tolerance(GetParam()))) << example.name;
  }
}

// As at the ends of a network, where an f32 image or f32 logits meet narrow activations.
TEST_F(KernelLimits, ProductsTakeAnyMixOfTypes) {
  const auto backend = open_gpus({all_gpus().front()}, Precision::fp16);
  for (OpCase example : cases_for(Precision::fp16)) {
    if (!multiplies(*example.op)) continue;
    example.inputs[0] = example.inputs[0].converted(DType::f32);
    const std::vector<Tensor> got = run_kernel(*backend, request_whole(example), example.inputs);
    EXPECT_LE(relative_error(got[0], evaluate_reference(*example.op, example.inputs)[0]), tolerance(Precision::fp16))
        << example.name;
  }
}

TEST_P(Kernels, SumsOverManyBlocksMatchTheReference) {
  const auto backend = open_gpus({all_gpus().front()}, GetParam());
  const Tensor tall = random_tensor({2, 50, 50, 24}, 1, 0, 1);
  const Tensor wide = random_tensor({1, 10, 10, 301}, 2, 0, 1);
  for (const OpCase& example :
       {case_of(Moments(Statistics::per_sample), {tall}), case_of(Moments(Statistics::per_channel), {wide}),
        case_of(Reduce(Combiner::sum, {0, 1, 2}), {tall}), case_of(Reduce(Combiner::sum, {1, 2}), {tall}),
        case_of(Reduce(Combiner::max, {0, 1, 2}), {tall}), case_of(Reduce(Combiner::sum, {1, 2, 3}), {wide})}) {
    expect_matches_reference(*backend, narrowed(example, GetParam()), tolerance(GetParam()));
  }
}

TEST_F(KernelLimits, StatisticsKeepTheVarianceOfDataFarFromZero) {
  const OpCase example = case_of(Moments(Statistics::per_channel), {random_tensor({1, 64, 64, 16}, 1, 999, 1001)});
  const auto variance = [](const std::vector<Tensor>& sums) {
    return sums[1].at(0) / 4096 - std::pow(sums[0].at(0) / 4096, 2);
  };
  EXPECT_NEAR(variance(run_kernel(*open_gpus({all_gpus().front()}), request_whole(example), example.inputs)),
              variance(evaluate_reference(*example.op, example.inputs)), 1e-5);
}

TEST_F(KernelLimits, AFormulaMayKeepMoreValuesThanPacketsHaveSlots) {
  Expression expression;
  const Scalar x = Scalar::input(expression, 0);
  std::vector<Scalar> powers{x};
  while (powers.size() < 40) powers.push_back(powers.back() * x);
  Scalar sum = x;
  for (const Scalar& term : powers) sum = sum + term;
  expression.results = {sum.term()};
  expect_matches_reference(*open_gpus({all_gpus().front()}),
                           case_of(Elementwise(expression, {5, 9}, {DType::f32}), {random_tensor({5, 9}, 1)}), 2e-5);
}

TEST_F(KernelLimits, AnUpdateTakesMoreWeightsThanOneLaunchHolds) {
  std::vector<Tensor> inputs{Tensor::filled({}, 0.1), Tensor::filled({}, 1), Tensor::filled({}, 3, DType::f64)};
  for (int i = 0; i < 2 * 500; ++i) inputs.push_back(random_tensor({i / 2 == 7 ? 20001 : 1 + i / 2 % 11}, i));
  expect_matches_reference(*open_gpus({all_gpus().front()}), case_of(Update({}), inputs), 2e-5);
}

TEST_F(KernelLimits, CopyBoxLeavesTheRestAlone) {
  const Shape shape{2, 9, 7, 3};
  const Region from{{0, 2}, {1, 6}, {0, 7}, {0, 3}};
  const Region to{{0, 2}, {3, 9}, {2, 7}, {0, 3}};
  const Region box = intersect(from, to);
  const Tensor source = random_tensor(shape_of(from), 1);
  const Tensor before = random_tensor(shape_of(to), 2);
  Tensor expected = before;
  copy_box(box, source.data(), from, expected.data(), to, sizeof(float));
  const KernelRequest request{std::make_shared<CopyBox>(box), {{DType::f32, shape, from}}, {{DType::f32, shape, to}}};
  EXPECT_EQ(run_kernel(*open_gpus({all_gpus().front()}), request, {source}, {.initial_outputs = {before}})[0],
            expected);
}

using Collectives = NeedsGpu;

TEST_F(Collectives, AllReduceCombinesOverEveryGpu) {
  const auto backend = open_gpus(all_gpus());
  const auto count = static_cast<float>(all_gpus().size());
  std::vector<DeviceFloats> sums;
  std::vector<DeviceFloats> maxima;
  std::vector<CollectiveMember> members;
  for (int device = 0; device < std::ssize(backend->devices()); ++device) {
    sums.emplace_back(*backend, device, std::vector<float>(100003, static_cast<float>(device + 1)));
    maxima.emplace_back(*backend, device, std::vector<float>{static_cast<float>(device)});
    members.push_back({device, &sums.back().stream(), {sums.back().data(), maxima.back().data()}});
  }
  backend->all_reduce({{DType::f32, 100003, Combiner::sum}, {DType::f32, 1, Combiner::max}}, members);
  for (const DeviceFloats& sum : sums) EXPECT_EQ(sum.read(), std::vector<float>(100003, count * (count + 1) / 2));
  for (const DeviceFloats& maximum : maxima) EXPECT_EQ(maximum.read().front(), count - 1);
}

TEST_F(Collectives, TransfersGoRoundARing) {
  const auto backend = open_gpus(all_gpus());
  const auto count = static_cast<int>(all_gpus().size());
  backend->join({.first_device = 0, .device_count = count});
  std::vector<DeviceFloats> sent;
  std::vector<DeviceFloats> received;
  std::vector<GpuTransfer> transfers;
  for (int device = 0; device < count; ++device) {
    sent.emplace_back(*backend, device, std::vector<float>(1000, static_cast<float>(device)));
    Stream* stream = &received.emplace_back(*backend, device, std::vector<float>(1000, -1)).stream();
    transfers.push_back({GpuTransfer::Direction::send, stream, sent.back().data(), 4000, (device + 1) % count});
    transfers.push_back(
        {GpuTransfer::Direction::receive, stream, received.back().data(), 4000, (device + count - 1) % count});
  }
  backend->transfer(transfers);
  for (int device = 0; device < count; ++device) {
    EXPECT_EQ(received[(device + 1) % count].read(), std::vector<float>(1000, static_cast<float>(device)));
  }
}

TEST_F(Collectives, NcclIsNotUsedForDevicesThatShareAGpu) {
  EXPECT_FALSE(open_gpus({all_gpus().front(), all_gpus().front()})->can_all_reduce({0, 1}));
}

}  // namespace
}  // namespace ortrain::testing
