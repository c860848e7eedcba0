// What the plug-in does on any machine, with a GPU or without.
#include "ops/convolution.h"
#include "tests/cuda/gpus.h"
#include "tests/ops/driver.h"

namespace ortrain::testing {
namespace {

TEST(Plugin, ListsGpusOrSaysWhyNot) {
  const GpuInventory inventory = plugin().inventory();
  EXPECT_NE(inventory.devices.empty(), inventory.why_unavailable.empty());
  EXPECT_GE(inventory.versions.size(), 4);
  EXPECT_EQ(ortrain_gpu_plugin(kGpuPluginVersion + 1), nullptr);
}

TEST(Plugin, PlansForAGpuThatIsOnlyDescribed) {
  const auto op =
      std::make_shared<Convolution>(Convolution::Direction::forward, Window(2, {3, 1, 1, 1}), Shape{64, 64});
  const KernelRequest request = request_whole({"", op, {Tensor({1, 64, 64, 32}), Tensor({32, 3, 3, 32})}});
  EXPECT_TRUE(open_gpus({"h100"}, Precision::tf32)->make_kernel(0, request)->name().ends_with("tensor cores"));
}

}  // namespace
}  // namespace ortrain::testing
