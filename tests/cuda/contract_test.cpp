// Planted bugs: each of these is silently wrong on a GPU, or hangs it, and the stand-in must catch it.
#include <nccl.h>

#include "backends/cuda/kernel.h"
#include "ops/convolution.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "tests/cuda/gpus.h"
#include "tests/cuda/stand_in/control.h"
#include "tests/ops/driver.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

class Planted : public ::testing::Test {
 protected:
  static constexpr int64_t kCount = 64;

  std::shared_ptr<const Kernel> kernel_for(const OpPtr& op, const std::vector<Tensor>& inputs, int device = 0) {
    return backend->make_kernel(device, request_whole({"", op, inputs}));
  }

  // Copies kCount floats with a kernel.
  void launch(Stream& stream, const void* input, void* output) {
    const Expression identity{{{Opcode::input}}, {0}};
    const auto op = std::make_shared<Elementwise>(identity, Shape{kCount}, std::vector{DType::f32});
    kernel_for(op, {Tensor({kCount})})->launch(stream, {{input}, {output}}, "enc1");
  }

  void all_reduce(const std::vector<CollectiveMember>& members) {
    backend->all_reduce({{DType::f32, kCount}}, members);
  }

  std::unique_ptr<GpuBackend> backend = open_gpus({"cuda:0", "cuda:1"}, Precision::tf32);
  DeviceFloats first{*backend, 0, std::vector<float>(kCount)};
  DeviceFloats second{*backend, 0, std::vector<float>(kCount)};
  DeviceFloats remote{*backend, 1, std::vector<float>(kCount)};
};

TEST_F(Planted, APointerOfAnotherDeviceOrOfTheHost) {
  expect_error([&] { launch(first.stream(), remote.data(), first.data()); }, {"cuda:0", "enc1", "memory of GPU 1"});
  const std::vector<float> pageable(kCount);
  expect_error([&] { launch(first.stream(), pageable.data(), first.data()); }, {"memory of the host"});
  expect_error([&] { first.stream().copy(first.data(), 0, second.data(), 1, 4); }, {"GPU 0 as if it were of GPU 1"});
}

TEST_F(Planted, AnOverrunOrAMisalignedAccess) {
  auto* bytes = static_cast<std::byte*>(first.data());
  expect_error([&] { launch(first.stream(), second.data(), bytes + 4); }, {"past the end"});
  expect_error([&] { launch(first.stream(), bytes + 1, second.data()); }, {"not aligned"});
}

TEST_F(Planted, AnEventOrAStreamOfTheWrongDevice) {
  const auto event = backend->make_event(1, true);
  expect_error([&] { first.stream().record(*event); }, {"event of GPU 1", "stream of GPU 0"});
  remote.stream().record(*event);
  expect_error([&] { event->seconds_since(*event); }, {"before a wait"});
  ASSERT_EQ(cudaSetDevice(1), cudaSuccess);
  const cudaStream_t stream = static_cast<cuda::CudaStream&>(first.stream()).handle();
  expect_error([&] { cuda::require(cudaMemsetAsync(first.data(), 0, 4, stream), ""); }, {"GPU 1 is current"});
  expect_error([&] { cuda::require(cudaMemsetAsync(remote.data(), 0, 4, nullptr), ""); }, {"default stream"});
}

TEST_F(Planted, ABufferOnTwoStreamsWithNoEventBetweenThem) {
  const auto event = backend->make_event(0, false);
  const auto copy_out = [&] { remote.stream().copy(remote.data(), 1, first.data(), 0, first.bytes()); };
  first.stream().record(*event);
  launch(first.stream(), second.data(), first.data());
  expect_error(copy_out, {"reads bytes that another stream writes"});
  remote.stream().wait(*event);
  expect_error(copy_out, {"no event"});  // The record came too early.
  first.stream().record(*event);
  remote.stream().wait(*event);
  copy_out();
  expect_error([&] { launch(first.stream(), second.data(), first.data()); },
               {"writes bytes that another stream reads"});
}

TEST_F(Planted, AWorkspaceTooSmallOrMisaligned) {
  const Memory operands = backend->allocate(0, 3 << 20);
  const std::shared_ptr<const Kernel> convolution =
      kernel_for(std::make_shared<Convolution>(Convolution::Direction::forward, Window(2, {3, 1, 1, 1}), Shape{16, 16}),
                 {Tensor({1, 16, 16, 3}), Tensor({32, 3, 3, 3})});
  const auto product = kernel_for(std::make_shared<MatMul>(false, false), {Tensor({8, 8}), Tensor({8, 8})});
  for (const auto& kernel : {convolution, product}) {
    const Memory workspace = backend->allocate(0, kernel->workspace_bytes());
    const Memory roomy = backend->allocate(0, kernel->workspace_bytes() + 4);
    const Memory cramped = backend->allocate(0, kernel->workspace_bytes() - kBufferAlignment);
    const auto launch_with = [&](void* area) {
      kernel->launch(first.stream(), {{operands.get(), operands.get() + (1 << 20)}, {operands.get() + (2 << 20)}, area},
                     "");
    };
    launch_with(workspace.get());
    expect_error([&] { launch_with(cramped.get()); }, {"stand-in"});
    expect_error([&] { launch_with(roomy.get() + 4); }, {"not aligned"});
  }
}

TEST_F(Planted, APlanOfAnotherDevice) {
  const auto op = std::make_shared<Convolution>(Convolution::Direction::forward, Window(2), Shape{1, 1});
  const auto kernel = kernel_for(op, {Tensor({1, 1, 1, 16}), Tensor({16, 1, 1, 16})}, 1);
  const Memory workspace = backend->allocate(0, kernel->workspace_bytes());
  expect_error(
      [&] { kernel->launch(first.stream(), {{first.data(), first.data()}, {second.data()}, workspace.get()}, ""); },
      {"planned for another GPU"});
}

TEST_F(Planted, AHostFunctionThatCallsCuda) {
  first.stream().call([&] { backend->allocate(0, 1); });
  expect_error([&] { first.stream().synchronize(); }, {"host function"});
}

TEST_F(Planted, ACollectiveOnMemoryOfAnotherDevice) {
  expect_error([&] { all_reduce({{0, &first.stream(), {remote.data()}}, {1, &remote.stream(), {remote.data()}}}); },
               {"memory of GPU 1"});
}

// The back end's interface cannot express these mistakes, so they are made with NCCL's own.
class PlantedInNccl : public Planted {
 protected:
  void TearDown() override {
    for (ncclComm_t communicator : communicators) ncclCommDestroy(communicator);
  }

  std::string breach_in_group(const std::function<void()>& calls) {
    ncclGroupStart();
    calls();
    return ncclGroupEnd() == ncclSuccess ? "" : ncclGetLastError(nullptr);
  }

  std::string connect(int second_gpu = 1) {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    return breach_in_group([&] {
      for (int rank = 0; rank < 2; ++rank) {
        cudaSetDevice(rank * second_gpu);
        ncclCommInitRank(&communicators[rank], 2, id, rank);
      }
    });
  }

  cudaStream_t stream(int rank) {
    return static_cast<cuda::CudaStream&>((rank == 0 ? first : remote).stream()).handle();
  }

  ncclResult_t reduce(int rank, size_t count) {
    void* data = (rank == 0 ? first : remote).data();
    return ncclAllReduce(data, data, count, ncclFloat32, ncclSum, communicators[rank], stream(rank));
  }

  void expect_breach(const std::function<void()>& calls, std::string_view words) {
    ASSERT_EQ(connect(), "");
    const std::string breach = breach_in_group(calls);
    EXPECT_NE(breach.find(words), std::string::npos) << breach;
  }

  std::array<ncclComm_t, 2> communicators{};
};

TEST_F(PlantedInNccl, TwoRanksOnOneGpu) { EXPECT_EQ(connect(0), "stand-in: two ranks are on GPU 0"); }

TEST_F(PlantedInNccl, ACallOutsideAGroup) {
  ASSERT_EQ(connect(), "");
  EXPECT_EQ(reduce(0, 8), ncclInvalidUsage);
}

TEST_F(PlantedInNccl, SizesThatDiffer) {
  expect_breach([&] { reduce(0, 8), reduce(1, 9); }, "collectives differ");
}

TEST_F(PlantedInNccl, OrdersThatDiffer) {
  expect_breach([&] { reduce(0, 8), reduce(0, 16), reduce(1, 16), reduce(1, 8); }, "collectives differ");
}

TEST_F(PlantedInNccl, ARankThatIsLeftOut) {
  expect_breach([&] { reduce(0, 8); }, "for ever");
}

TEST_F(PlantedInNccl, ASendWithNoReceive) {
  expect_breach([&] { ncclSend(first.data(), 4, ncclUint8, 1, communicators[0], stream(0)); }, "no receive");
}

TEST(Recipes, CountTheirLaunchesTruly) {
  const auto backend = open_gpus({"cuda:0"});
  for (const OpCase& example : op_cases()) {
    if (example.op->flops(example.signature()) > 3e6) continue;
    const KernelRequest request = request_whole(example);
    const auto kernel = backend->make_kernel(0, request);
    const int64_t before = stand_in::counts().launches;
    run_kernel(*backend, request, example.inputs, {.in_place = true});
    EXPECT_EQ(stand_in::counts().launches - before, 2 * kernel->launches()) << example.name;
  }
}

}  // namespace
}  // namespace ortrain::testing
