#include "backends/cuda/peers.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

#include "runtime/random.h"

namespace ortrain::cuda {
namespace {

bool enable_access(const Gpu& gpu, const Gpu& peer) {
  return on_gpu(gpu, [&] {
    int offered = 0;
    require(cudaDeviceCanAccessPeer(&offered, gpu.ordinal, peer.ordinal), "asking for peer access");
    if (offered == 0) return false;
    const cudaError_t status = cudaDeviceEnablePeerAccess(peer.ordinal, 0);
    cudaGetLastError();  // Where it is refused, as beyond eight peers, copies go through the host.
    return status == cudaSuccess || status == cudaErrorPeerAccessAlreadyEnabled;
  });
}

void disable_access(const Gpu& gpu, const Gpu& peer) {
  on_gpu(gpu, [&] { require(cudaDeviceDisablePeerAccess(peer.ordinal), "ending peer access"); });
}

bool copy_arrives(const std::shared_ptr<Devices>& devices, int from, int to) {
  constexpr int64_t kWords = 8192;
  constexpr int64_t kBytes = kWords * sizeof(uint64_t);
  const Memory sent = allocate_pinned(devices->gpus[from], kBytes);
  const Memory received = allocate_pinned(devices->gpus[to], kBytes);
  const Memory source = allocate_on(devices->gpus[from], kBytes);
  const Memory target = allocate_on(devices->gpus[to], kBytes);
  // Each pair has its own words, since a freed buffer may come back holding the last pair's.
  for (int64_t i = 0; i < kWords; ++i) reinterpret_cast<uint64_t*>(sent.get())[i] = subkey(subkey(from, to), i);
  CudaStream sender(devices, from);
  CudaStream receiver(devices, to);
  sender.copy(source.get(), from, sent.get(), kHost, kBytes);
  sender.synchronize();
  // The receiver pulls, as it does a halo.
  receiver.copy(target.get(), to, source.get(), from, kBytes);
  receiver.copy(received.get(), kHost, target.get(), to, kBytes);
  receiver.synchronize();
  return std::memcmp(sent.get(), received.get(), kBytes) == 0;
}

bool connect_pair(const std::shared_ptr<Devices>& devices, int a, int b, bool direct) {
  const Gpu& first = devices->gpus[a];
  const Gpu& second = devices->gpus[b];
  const auto copies_arrive = [&] { return copy_arrives(devices, a, b) && copy_arrives(devices, b, a); };
  const CurrentGpu current(first, "the test of copies between GPUs");
  const bool forth = direct && enable_access(first, second);
  const bool back = direct && enable_access(second, first);
  if (copies_arrive()) return true;
  if (forth) disable_access(first, second);
  if (back) disable_access(second, first);
  if (!copies_arrive()) {
    fail(
        "copies between {} and {} arrive damaged, even through the host. Use one of them, and have the machine "
        "checked.",
        first.name, second.name);
  }
  std::fputs(text("warning: direct copies between {} and {} arrive damaged, so they go through the host, which is "
                  "slower. The IOMMU or PCIe ACS is the usual cause.\n",
                  first.name, second.name)
                 .c_str(),
             stderr);
  return false;
}

}  // namespace

bool connect_peers(const std::shared_ptr<Devices>& devices) {
  std::map<int, int> device_of;  // One for each GPU.
  for (int device = 0; device < std::ssize(devices->gpus); ++device) {
    device_of.emplace(devices->gpus[device].ordinal, device);
  }
  const char* setting = std::getenv("ORTRAIN_GPU_PEERS");
  const bool direct = setting == nullptr || std::string_view(setting) != "0";
  bool sound = direct;
  for (const auto& [ordinal, device] : device_of) {
    for (const auto& [other_ordinal, other] : device_of) {
      if (ordinal < other_ordinal && !connect_pair(devices, device, other, direct)) sound = false;
    }
  }
  return sound;
}

}  // namespace ortrain::cuda
