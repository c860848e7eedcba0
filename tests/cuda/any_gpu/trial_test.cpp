// The trials of a new GPU must find no fault where there is none.
#include "backends/cpu/backend.h"
#include "compiler/program/program.h"
#include "executor/kernel_trial.h"
#include "tests/cuda/any_gpu/steps.h"
#include "tests/cuda/gpus.h"
#include "tests/cuda/trials.h"
#include "tests/ops/driver.h"

namespace ortrain::testing {
namespace {

class Trials : public NeedsGpu {
 protected:
  // As in a run, a fault counts only if other inputs show it too.
  Verdict verdict_on(const Kernel& made, Backend& gpus, int device) {
    const auto& kernel = dynamic_cast<const GpuKernel&>(made);
    EXPECT_TRUE(kernel.engines_pass());
    const Verdict verdict = try_kernel(kernel, gpus, device, *cpu, 0);
    return verdict == Verdict::wrong ? try_kernel(kernel, gpus, device, *cpu, 1) : verdict;
  }

  ScopedTrials trials;
  std::unique_ptr<Backend> cpu = make_cpu_backend({"cpu:0"}, {.direct_convolutions = true, .threads = 1});
};

TEST_F(Trials, PassEveryPrimitive) {
  const auto gpu = open_gpus({all_gpus().front()});
  for (const OpCase& example : op_cases()) {
    if (example.op->flops(example.signature()) > 3e6) continue;
    EXPECT_EQ(verdict_on(*gpu->make_kernel(0, request_whole(example)), *gpu, 0), Verdict::sound) << example.name;
  }
}

TEST_F(Trials, PassEveryKernelOfANarrowStepInBands) {
  const UNetStep step({.depth = 1, .filters = 8, .dropout = 0.2F}, 2, {104, 28}, "bce+dice", OptimizerKind::adam);
  const auto gpus = open_gpus(std::vector(2, all_gpus().front()), Precision::fp16);
  const Plan plan = make_plan(step.graph(), *gpus, {.strategy = Strategy::spatial});
  for (const Instruction& instruction : plan.program->instructions) {
    const auto* launch = instruction.as<Launch>();
    if (launch == nullptr || instruction.device != 1 || launch->op->name() == "CopyBox") continue;
    EXPECT_EQ(verdict_on(*launch->kernel, *gpus, 1), Verdict::sound)
        << instruction.layer << ": " << launch->op->describe();
  }
}

}  // namespace
}  // namespace ortrain::testing
