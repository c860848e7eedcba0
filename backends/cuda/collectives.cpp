#include "backends/cuda/collectives.h"

#include <nccl.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <span>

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
void in_group(const Gpu& gpu, const char* what, const std::function<void()>& calls) {
  const CurrentGpu current(gpu, what);
  const std::string action = std::string("starting ") + what;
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
  in_group(devices_->gpus[devices[0]], "the connection of the GPUs", [&] {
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
  // The patrol's thread must not be the one that destroys them.
  const Communicators& kept = communicators_.emplace_back(std::move(communicators));
  patrols_.emplace_back([this, &kept](const std::stop_token& stop) { patrol(stop, kept); });
  require_sound_sums(kept, world);
  return kept;
}

// The test of direct copies sees only this process's GPUs, and NCCL has ways of its own.
void Collectives::require_sound_sums(const Communicators& communicators, const GpuWorld& world) {
  constexpr int64_t kCount = 8192;
  constexpr int64_t kBytes = kCount * sizeof(int64_t);
  const Gpu& first = devices_->gpus[communicators.begin()->first];
  const CurrentGpu current(first, "the test of NCCL");
  const Memory pinned = allocate_pinned(first, kBytes);
  const std::span words(reinterpret_cast<int64_t*>(pinned.get()), kCount);
  std::vector<Memory> buffers;
  std::deque<CudaStream> streams;
  std::vector<CollectiveMember> members;
  for (const auto& [device, communicator] : communicators) {
    for (int64_t i = 0; i < kCount; ++i) words[i] = i * (1 + world.first_device + std::ssize(members));
    void* data = buffers.emplace_back(allocate_on(devices_->gpus[device], kBytes)).get();
    CudaStream& stream = streams.emplace_back(devices_, device);
    stream.copy(data, device, words.data(), kHost, kBytes);
    stream.synchronize();
    members.push_back({device, &stream, {data}});
  }
  reduce_over(communicators, {{DType::i64, kCount}}, members);
  for (const auto& [device, stream, tensors] : members) {
    stream->copy(words.data(), kHost, tensors[0], device, kBytes);
    stream->synchronize();
    for (int64_t i = 0; i < kCount; ++i) {
      if (words[i] == i * world.device_count * (world.device_count + 1) / 2) continue;
      fail("{}: NCCL's sums arrive damaged. The IOMMU or PCIe ACS is the usual cause: set ORTRAIN_GPU_PEERS=0.",
           devices_->gpus[device].name);
    }
  }
}

// Once the host is held up, looks for the cause: NCCL's kernels would wait for ever for a GPU or a peer that has
// failed.
void Collectives::patrol(const std::stop_token& stop, const Communicators& communicators) {
  constexpr Alarm::Seconds kSuspiciousWait{0.3};
  while (nap(stop)) {
    for (const auto& [device, communicator] : communicators) {
      const Gpu& gpu = devices_->gpus[device];
      if (gpu.alarm->longest_wait() < kSuspiciousWait) break;
      try {
        // Any call tells of a GPU that has failed for good.
        CudaEvent(devices_, device, false).is_reached();
        ncclResult_t status = ncclSuccess;
        on_gpu(gpu, [&] { require(ncclCommGetAsyncError(communicator.get(), &status), "asking for errors"); });
        if (status != ncclSuccess && status != ncclInProgress) {
          fail("{}: a collective has failed: {}.", gpu.name, explain(status));
        }
      } catch (const Error& error) {
        end_process(error.what());
      }
    }
  }
}

const Collectives::Communicators& Collectives::world() const {
  check(!world_.empty(), "the GPUs of other processes were used before join()");
  return world_;
}

void Collectives::reduce_over(const Communicators& communicators, const std::vector<CollectiveTensor>& tensors,
                              const std::vector<CollectiveMember>& members) {
  const auto is_driven = [](const CollectiveMember& member) { return member.stream != nullptr; };
  in_group(devices_->gpus[std::ranges::find_if(members, is_driven)->device], "an all-reduce", [&] {
    for (const CollectiveMember& member : members) {
      if (!is_driven(member)) continue;
      const auto& stream = static_cast<const CudaStream&>(*member.stream);
      on_gpu(stream.gpu(), [&] {
        for (size_t i = 0; i < tensors.size(); ++i) {
          void* data = member.tensors[i];
          require(ncclAllReduce(data, data, tensors[i].count, nccl_type(tensors[i].dtype),
                                nccl_operation(tensors[i].combiner), communicators.at(member.device).get(),
                                stream.handle()),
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
  if (transfers.empty()) return;
  in_group(static_cast<const CudaStream&>(*transfers[0].stream).gpu(), "a copy between processes", [&] {
    for (const GpuTransfer& transfer : transfers) {
      const auto& stream = static_cast<const CudaStream&>(*transfer.stream);
      ncclComm_t communicator = world().at(stream.device()).get();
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
