#include "backends/cuda/collectives.h"

#include <nccl.h>

#include <algorithm>
#include <numeric>

namespace ortrain::cuda {
namespace {

std::string explain(ncclResult_t status) {
  const std::string detail = ncclGetLastError(nullptr);
  return ncclGetErrorString(status) + (detail.empty() ? "" : " (" + detail + ")");
}

void require(ncclResult_t status, std::string_view action) {
  if (status == ncclSuccess) return;
  fail("NCCL failed while {}: {}. NCCL_DEBUG=WARN tells more; with no network, set NCCL_SOCKET_IFNAME=lo.", action,
       explain(status));
}

// One thread's calls for several GPUs would wait for each other outside a group.
void in_group(std::string_view action, const std::function<void()>& calls) {
  require(ncclGroupStart(), action);
  try {
    calls();
  } catch (...) {
    ncclGroupEnd();
    throw;
  }
  require(ncclGroupEnd(), action);
}

ncclDataType_t nccl_type(DType dtype) {
  switch (dtype) {
    case DType::f32:
      return ncclFloat32;
    case DType::f64:
      return ncclFloat64;
    case DType::bf16:
      return ncclBfloat16;
    case DType::f16:
      return ncclFloat16;
    case DType::i64:
      break;
  }
  return ncclInt64;
}

ncclRedOp_t nccl_operation(Combiner combiner) {
  if (combiner == Combiner::sum) return ncclSum;
  return combiner == Combiner::max ? ncclMax : ncclMin;
}

}  // namespace

Collectives::Communicators Collectives::connect(const std::vector<int>& devices, const GpuWorld& world) {
  ncclUniqueId id{};
  if (world.first_device == 0) require(ncclGetUniqueId(&id), "starting");
  if (world.broadcast) world.broadcast(&id, sizeof(id));
  std::vector<ncclComm_t> handles(devices.size());
  const HostAlarm::Armed armed(alarm_, "connecting the GPUs");
  in_group("connecting the GPUs", [&] {
    for (int i = 0; i < std::ssize(devices); ++i) {
      on_gpu(devices_->gpus[devices[i]], [&] {
        require(ncclCommInitRank(&handles[i], world.device_count, id, world.first_device + i), "connecting the GPUs");
      });
    }
  });
  Communicators communicators;
  for (size_t i = 0; i < devices.size(); ++i) {
    // Destroying one waits for the other processes. After a failure they do not come, and the error must be heard.
    communicators[devices[i]] =
        owned_on(devices_->gpus[devices[i]], handles[i], [alone = !world.broadcast](ncclComm_t held) {
          if (alone || std::uncaught_exceptions() == 0) ncclCommDestroy(held);
        });
  }
  return communicators;
}

const Collectives::Communicators& Collectives::world() const {
  check(!world_.empty(), "the GPUs of other processes were used before join()");
  return world_;
}

void Collectives::issue(const char* what, const Communicators& communicators, const std::vector<CudaStream*>& streams,
                        const std::function<void()>& calls) {
  const auto fault = [&communicators]() -> std::string {
    for (const auto& [device, communicator] : communicators) {
      ncclResult_t status = ncclSuccess;
      require(ncclCommGetAsyncError(communicator.get(), &status), "asking for errors");
      if (status != ncclSuccess && status != ncclInProgress) return explain(status);
    }
    return "";
  };
  const HostAlarm::Armed armed(alarm_, what);
  watchdog_.watch(what, streams, [&] { in_group(std::string("starting ") + what, calls); }, fault);
}

void Collectives::reduce_over(const Communicators& communicators, const std::vector<CollectiveTensor>& tensors,
                              const std::vector<CollectiveMember>& members) {
  std::vector<CudaStream*> streams;
  for (const CollectiveMember& member : members) streams.push_back(static_cast<CudaStream*>(member.stream));
  issue("an all-reduce", communicators, streams, [&] {
    for (size_t m = 0; m < members.size(); ++m) {
      on_gpu(streams[m]->gpu(), [&] {
        for (size_t i = 0; i < tensors.size(); ++i) {
          void* data = members[m].tensors[i];
          require(ncclAllReduce(data, data, tensors[i].count, nccl_type(tensors[i].dtype),
                                nccl_operation(tensors[i].combiner), communicators.at(members[m].device).get(),
                                streams[m]->handle()),
                  "starting an all-reduce");
        }
      });
    }
  });
}

void Collectives::all_reduce(const std::vector<CollectiveTensor>& tensors,
                             const std::vector<CollectiveMember>& members) {
  std::vector<int> devices;
  for (const CollectiveMember& member : members) devices.push_back(member.device);
  if (!groups_.contains(devices)) {
    groups_[devices] = connect(devices, {.first_device = 0, .device_count = static_cast<int>(devices.size())});
  }
  reduce_over(groups_.at(devices), tensors, members);
}

void Collectives::join(const GpuWorld& world) {
  std::vector<int> devices(devices_->gpus.size());
  std::iota(devices.begin(), devices.end(), 0);
  world_ = connect(devices, world);
}

void Collectives::all_reduce_world(const std::vector<CollectiveTensor>& tensors,
                                   const std::vector<CollectiveMember>& members) {
  reduce_over(world(), tensors, members);
}

void Collectives::transfer(const std::vector<GpuTransfer>& transfers) {
  std::vector<CudaStream*> streams;
  for (const GpuTransfer& transfer : transfers) {
    auto* stream = static_cast<CudaStream*>(transfer.stream);
    if (std::ranges::count(streams, stream) == 0) streams.push_back(stream);
  }
  issue("a copy between processes", world(), streams, [&] {
    for (const GpuTransfer& transfer : transfers) {
      const auto& stream = static_cast<const CudaStream&>(*transfer.stream);
      ncclComm_t communicator = world_.at(stream.device()).get();
      on_gpu(stream.gpu(), [&] {
        require(transfer.direction == GpuTransfer::Direction::send
                    ? ncclSend(transfer.data, transfer.bytes, ncclUint8, transfer.peer, communicator, stream.handle())
                    : ncclRecv(transfer.data, transfer.bytes, ncclUint8, transfer.peer, communicator, stream.handle()),
                "starting a copy between processes");
      });
    }
  });
}

}  // namespace ortrain::cuda
