// The trials of a new GPU, on one with planted faults; and which engines are taken in the first place.
#include "backends/cpu/backend.h"
#include "compiler/program/program.h"
#include "executor/trials.h"
#include "ops/convolution.h"
#include "tests/cuda/any_gpu/steps.h"
#include "tests/cuda/gpus.h"
#include "tests/cuda/stand_in/control.h"
#include "tests/cuda/trials.h"

namespace ortrain::testing {
namespace {

// Those of layers on the image's own level, which is where the planted ones go wrong.
std::set<int64_t> engines_in(const Plan& plan) {
  std::set<int64_t> engines;
  for (const Instruction& instruction : plan.program->instructions) {
    const auto* launch = instruction.as<Launch>();
    if (launch == nullptr || !instruction.layer.starts_with("down0")) continue;
    const std::string method = launch->kernel->name();
    if (const size_t at = method.find("engine "); at != std::string::npos)
      engines.insert(std::stoll(method.substr(at + 7)));
  }
  return engines;
}

class NewGpu : public ::testing::Test {
 protected:
  Plan tried_plan(Backend& gpus) { return make_tried_plan(step.graph(), gpus, {}, *cpu); }

  ScopedTrials trials;
  UNetStep step{{.depth = 1, .filters = 16}, 2, {24, 16}};
  std::unique_ptr<Backend> cpu = make_cpu_backend({"cpu:0"}, {.direct_convolutions = true, .threads = 1});
};

TEST_F(NewGpu, WrongEnginesAreBarredAndTheNextAreTakenOnceAndForAll) {
  const std::set<int64_t> wrong = engines_in(make_plan(step.graph(), *open_gpus({"cuda:0"}, Precision::tf32), {}));
  ASSERT_FALSE(wrong.empty());
  const stand_in::ScopedSettings machine({.wrong_engines = wrong});
  const double expected = step.run(*cpu, make_plan(step.graph(), *cpu, {})).loss;
  const auto gpu = open_gpus({"cuda:0"}, Precision::tf32);
  EXPECT_GT(std::abs(step.run(*gpu, make_plan(step.graph(), *gpu, {})).loss - expected), 1e-3);

  ::testing::internal::CaptureStderr();
  const Plan plan = tried_plan(*gpu);
  EXPECT_NE(::testing::internal::GetCapturedStderr().find("is barred"), std::string::npos);
  EXPECT_NEAR(step.run(*gpu, plan).loss, expected, 1e-3);

  const int64_t launches = stand_in::counts().launches;
  const auto again = open_gpus({"cuda:0"}, Precision::tf32);
  EXPECT_EQ(engines_in(tried_plan(*again)), engines_in(plan));
  EXPECT_EQ(stand_in::counts().launches, launches);
}

TEST_F(NewGpu, AWrongKernelOfOursIsAnError) {
  const stand_in::ScopedSettings machine({.large_grids_lose_blocks = true});
  expect_error([&] { tried_plan(*open_gpus({"cuda:0"})); }, {"gives wrong results on cuda:0", "ORTRAIN_GPU_TRIALS=0"});
}

std::string methods_for(const std::string& gpu, const BackendOptions& options) {
  const UNetStep step({}, 16, {512, 512});
  const Plan plan = make_plan(step.graph(), *plugin().open({gpu}, options), {});
  std::string methods;
  for (const Instruction& instruction : plan.program->instructions) {
    if (const auto* launch = instruction.as<Launch>())
      methods += launch->op->name() + " by " + launch->kernel->name() + ";\n";
  }
  return methods;
}

TEST(Engines, TheGenericOneDoesNotWinByItsSmallWorkspace) {
  const std::string methods = methods_for("h100", {.precision = Precision::fp32});
  EXPECT_NE(methods.find("Convolution by cudnn engine"), std::string::npos);
  for (const char* generic : {"Convolution by cudnn engine 0;", "Convolution by cudnn engine 0,"})
    EXPECT_EQ(methods.find(generic), std::string::npos) << methods;
}

TEST(Engines, ThoseWhoseBitsVaryAreTakenOnlyOnRequest) {
  EXPECT_NE(methods_for("gpu", {.nondeterministic = true}), methods_for("gpu", {}));
}

// For this one cuDNN's first choice is engine 47, in three parts and with 416 bytes of workspace.
TEST(Engines, AWeightGradientKeepsItsPartsInFloat) {
  const auto op = std::make_shared<ConvolutionWeightGradient>(Window(2, {3, 1, 1, 1}), 1);
  const TensorType activation{{16, 32, 32, 512}, DType::bf16};
  Signature signature{{activation, activation}};
  signature.outputs = op->infer(signature.inputs);
  const Domain domain = op->domain(signature);
  const auto kernel =
      open_gpus({"a100"}, Precision::bf16)->make_kernel(0, request_part(op, signature, domain, whole(domain.extents)));
  EXPECT_EQ(kernel->name().find("engine 47"), std::string::npos);
  EXPECT_NE(kernel->name().find("tensor cores"), std::string::npos);
}

}  // namespace
}  // namespace ortrain::testing
