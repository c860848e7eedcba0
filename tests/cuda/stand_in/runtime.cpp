// The CUDA runtime's functions. See cuda_runtime_api.h for the contracts.
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>

#include "tests/cuda/stand_in/machine.h"

using namespace ortrain;
using namespace ortrain::stand_in;

namespace {

void demand_device(int device) {
  demand(device >= 0 && device < machine().settings.gpus, "there is no GPU {}", device);
}

CUevent_st& event_of(cudaEvent_t handle) {
  demand(machine().events.contains(handle), "an event that has been destroyed is used");
  return *handle;
}

int64_t free_bytes(int device) {
  int64_t bytes = machine().settings.memory_bytes;
  for (const auto& [address, allocation] : machine().allocations) {
    if (allocation.device == device) bytes -= allocation.span.end - allocation.span.begin;
  }
  return bytes;
}

// New memory is all NaNs, so that whatever counts on its contents shows.
void* allocate(size_t bytes, int device) {
  machine().demand_may_synchronize("memory is allocated");
  auto* data = static_cast<std::byte*>(operator new(bytes, std::align_val_t{kBufferAlignment}));
  std::memset(data, 0xff, bytes);
  machine().allocations[data] = {device, {data, data + bytes}};
  ++machine().counts.allocations;
  return data;
}

// As in CUDA, this waits for the GPUs.
void release(void* data, bool of_host) {
  machine().demand_may_synchronize("memory is freed");
  const auto found = machine().allocations.find(static_cast<std::byte*>(data));
  demand(found != machine().allocations.end() && (found->second.device == kHost) == of_host,
         "a wrong address is freed");
  machine().allocations.erase(found);
  operator delete(data, std::align_val_t{kBufferAlignment});
  ++machine().counts.host_waits;
}

// The host's side of a copy may be any memory; only pinned memory is followed from stream to stream.
void use_for_copy(const CUstream_st& stream, const void* address, size_t bytes, int device, bool written) {
  if (device == kHost && machine().find(address) == nullptr) return;
  const auto* begin = static_cast<const std::byte*>(address);
  Allocation& allocation = machine().locate(address, static_cast<int64_t>(bytes), device, "a copy");
  machine().use(stream, allocation, {begin, begin + bytes, written}, "a copy");
}

void copy(void* target, int to, const void* source, int from, size_t bytes, const CUstream_st& stream) {
  use_for_copy(stream, source, bytes, from, false);
  use_for_copy(stream, target, bytes, to, true);
  const auto distance = std::abs(static_cast<const std::byte*>(target) - static_cast<const std::byte*>(source));
  demand(static_cast<size_t>(distance) >= bytes, "the two sides of a copy overlap");
  std::memcpy(target, source, bytes);
}

// Gives a copy's side the device that its memory has, unless that is the host: unified addressing needs no more.
int device_side(const void* address) {
  const Allocation* allocation = machine().find(address);
  return allocation == nullptr || allocation->device == kHost ? this_thread().device : allocation->device;
}

template <typename Waited>
cudaError_t wait_for(const std::function<const Waited&()>& find) {
  bool hangs = false;
  const cudaError_t status = runtime_call([&] {
    demand(this_thread().capturing == nullptr, "the host waits during a capture");
    hangs = find().hangs;
    machine().host.join(find().clock);
    ++machine().counts.host_waits;
  });
  if (hangs) std::this_thread::sleep_for(std::chrono::hours(1));
  return status;
}

}  // namespace

const char* cudaGetErrorName(cudaError_t error) { return error == kBreach ? "cudaErrorAssert" : "cudaError"; }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  return error == kBreach ? this_thread().last_breach.c_str() : "refused";
}

cudaError_t cudaGetLastError() { return std::exchange(this_thread().last_error, cudaSuccess); }

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  const int version = machine().settings.driver_version;
  *driverVersion = version == 0 ? CUDART_VERSION : std::max(version, 0);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = machine().settings.gpus;
  return remember(*count == 0 ? cudaErrorNoDevice : cudaSuccess);
}

cudaError_t cudaSetDevice(int device) {
  return runtime_call([&] {
    demand_device(device);
    this_thread().device = device;
  });
}

cudaError_t cudaGetDevice(int* device) {
  *device = this_thread().device;
  return cudaSuccess;
}

// A context is just its GPU's number.
cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr, unsigned int /*cudaVersion*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*driverStatus*/) {
  const auto get = [](intptr_t* context) { return (*context = this_thread().device), 0; };
  const auto set = [](intptr_t context) { return (this_thread().device = static_cast<int>(context)), 0; };
  const std::map<std::string, void*> functions{{"cuCtxGetCurrent", reinterpret_cast<void*>(+get)},
                                               {"cuCtxSetCurrent", reinterpret_cast<void*>(+set)}};
  *funcPtr = functions.contains(symbol) ? functions.at(symbol) : nullptr;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  return runtime_call([&] {
    demand_device(device);
    const cuda::Gpu gpu = machine().gpu();
    *prop = {.name = "Stand-in for a GPU"};
    // Every process has a machine of its own.
    text("{}/{}", getpid(), device).copy(prop->uuid.bytes, sizeof(prop->uuid.bytes));
    prop->major = gpu.capability / 10;
    prop->minor = gpu.capability % 10;
    prop->multiProcessorCount = gpu.multiprocessors;
    prop->totalGlobalMem = machine().settings.memory_bytes;
    prop->memoryBusWidth = gpu.memory_bus_bits;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return runtime_call([&] {
    demand_device(device);
    demand(attr == cudaDevAttrClockRate || attr == cudaDevAttrMemoryClockRate, "an unknown attribute is asked for");
    *value = attr == cudaDevAttrClockRate ? machine().gpu().clock_khz : machine().gpu().memory_clock_khz;
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int device, int peerDevice) {
  return runtime_call([&] {
    demand_device(device);
    demand_device(peerDevice);
    *canAccessPeer = machine().settings.peer_access && device != peerDevice ? 1 : 0;
  });
}

cudaError_t cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr /*attr*/, int srcDevice, int dstDevice) {
  const cudaError_t status =
      runtime_call([&] { demand(srcDevice != dstDevice, "a GPU is asked for its link to itself"); });
  return status == cudaSuccess ? cudaDeviceCanAccessPeer(value, srcDevice, dstDevice) : status;
}

cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned int /*flags*/) {
  bool is_new = true;
  const cudaError_t status = runtime_call([&] {
    demand(machine().settings.peer_access && peerDevice != this_thread().device, "there is no such peer access");
    is_new = machine().peers.emplace(this_thread().device, peerDevice).second;
  });
  return is_new ? status : remember(cudaErrorPeerAccessAlreadyEnabled);
}

cudaError_t cudaDeviceDisablePeerAccess(int peerDevice) {
  return runtime_call(
      [&] { demand(machine().peers.erase({this_thread().device, peerDevice}) == 1, "peer access was not on"); });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime_call([&] {
    *free = free_bytes(this_thread().device);
    *total = machine().settings.memory_bytes;
  });
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  bool fits = true;
  const cudaError_t status = runtime_call([&] {
    fits = static_cast<int64_t>(size) <= free_bytes(this_thread().device);
    if (fits) *devPtr = allocate(size, this_thread().device);
  });
  return fits ? status : remember(cudaErrorMemoryAllocation);
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned int /*flags*/) {
  return runtime_call([&] { *pHost = allocate(size, kHost); });
}

cudaError_t cudaFree(void* devPtr) {
  return runtime_call([&] { release(devPtr, false); });
}

cudaError_t cudaFreeHost(void* ptr) {
  return runtime_call([&] { release(ptr, true); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned int flags, int /*priority*/) {
  return runtime_call([&] {
    demand(flags == cudaStreamNonBlocking, "a stream would wait for the default stream");
    Machine& all = machine();
    size_t slot = 0;
    while (std::ranges::any_of(all.streams, [&](const CUstream_st* other) { return other->slot == slot; })) ++slot;
    all.issued.ticks.resize(std::max(all.issued.ticks.size(), slot + 1));
    *pStream = new CUstream_st{this_thread().device, slot, {std::vector<int64_t>(slot + 1)}};
    all.streams.insert(*pStream);
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call([&] {
    const std::unique_ptr<CUstream_st> gone(&machine().stream(stream));
    machine().streams.erase(stream);
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return wait_for<CUstream_st>([&]() -> const CUstream_st& { return machine().stream(stream); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  return runtime_call([&] {
    *event = new CUevent_st{.device = this_thread().device, .timed = (flags & cudaEventDisableTiming) == 0};
    machine().events.insert(*event);
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call([&] {
    const std::unique_ptr<CUevent_st> gone(&event_of(event));
    machine().events.erase(event);
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call([&] {
    CUevent_st& mark = event_of(event);
    const CUstream_st& queue = machine().begin_call(stream);
    demand(mark.device == queue.device, "an event of GPU {} is recorded on a stream of GPU {}", mark.device,
           queue.device);
    mark = {mark.device, mark.timed, true, queue.hangs, queue.clock, std::chrono::steady_clock::now()};
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int /*flags*/) {
  return runtime_call([&] {
    CUstream_st& queue = machine().begin_call(stream);
    queue.clock.join(event_of(event).clock);
    queue.hangs = queue.hangs || event->hangs;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return wait_for<CUevent_st>([&]() -> const CUevent_st& { return event_of(event); });
}

// It orders nothing here, or the watchdog's questions would hide races.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  bool hangs = false;
  const cudaError_t status = runtime_call([&] { hangs = event_of(event).hangs; });
  return hangs ? cudaErrorNotReady : status;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call([&] {
    demand(event_of(start).device == event_of(end).device, "the time between events of two GPUs is asked for");
    for (const CUevent_st* event : {start, end}) {
      demand(event->timed && event->recorded, "the time of an event that has none is asked for");
      for (size_t slot = 0; slot < event->clock.ticks.size(); ++slot) {
        demand(event->clock.at(slot) <= machine().host.at(slot), "the time of an event is read before a wait for it");
      }
    }
    *ms = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind, cudaStream_t stream) {
  return runtime_call([&] {
    const bool to_host = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyHostToHost;
    const bool from_host = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyHostToHost;
    const bool is_pageable = machine().find(dst) == nullptr || machine().find(src) == nullptr;
    demand(!is_pageable || !machine().stream(stream).capture, "a graph would copy from memory that is not pinned");
    machine().submit(stream, [=](const CUstream_st& queue) {
      copy(dst, to_host ? kHost : device_side(dst), src, from_host ? kHost : device_side(src), count, queue);
    });
  });
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int dstDevice, const void* src, int srcDevice, size_t count,
                                cudaStream_t stream) {
  return runtime_call([&] {
    CUstream_st& queue = machine().begin_call(stream);
    copy(dst, dstDevice, src, srcDevice, count, queue);
    const Settings& settings = machine().settings;
    const bool pulls_directly = queue.device == dstDevice && machine().peers.contains({dstDevice, srcDevice});
    queue.hangs = queue.hangs || (pulls_directly && settings.copies_between_gpus_hang);
    if (settings.all_copies_between_gpus_are_damaged || (pulls_directly && settings.direct_copies_are_damaged)) {
      static_cast<std::byte*>(dst)[count / 2] ^= std::byte{1};
    }
  });
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return runtime_call([&] {
    machine().submit(stream, [=](const CUstream_st& queue) {
      machine().use(queue, devPtr, static_cast<int64_t>(count), true, "a memset");
      std::memset(devPtr, value, count);
    });
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void* userData) {
  const cudaError_t status = runtime_call([&] { machine().begin_call(stream); });
  if (status != cudaSuccess) return status;
  this_thread().in_host_function = true;
  fn(userData);
  this_thread().in_host_function = false;
  return status;
}
