#include "tests/cuda/stand_in/machine.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace ortrain::stand_in {
namespace {

std::string owner(int device) { return device == kHost ? "the host" : text("GPU {}", device); }

}  // namespace

void Clock::join(const Clock& other) {
  ticks.resize(std::max(ticks.size(), other.ticks.size()));
  for (size_t slot = 0; slot < other.ticks.size(); ++slot) ticks[slot] = std::max(ticks[slot], other.ticks[slot]);
}

Machine& machine() {
  static auto* const only = new Machine;  // Never destroyed: static objects elsewhere may hold its streams.
  return *only;
}

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

ScopedSettings::ScopedSettings(const Settings& settings) {
  machine().settings = settings;
  machine().peers.clear();
}

ScopedSettings::~ScopedSettings() {
  machine().settings = {};
  machine().peers.clear();
}

Counts counts() {
  const std::lock_guard lock(machine().mutex);
  return machine().counts;
}

cuda::Gpu Machine::gpu() const {
  const std::vector<cuda::Gpu> known = cuda::described_gpus();
  return *std::ranges::find(known, settings.like, &cuda::Gpu::name);
}

Allocation* Machine::find(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto after = allocations.upper_bound(byte);
  if (after == allocations.begin()) return nullptr;
  Allocation& allocation = std::prev(after)->second;
  return byte <= allocation.span.end ? &allocation : nullptr;
}

Allocation& Machine::locate(const void* address, int64_t bytes, int device, std::string_view what) {
  Allocation* allocation = find(address);
  const int actual = allocation == nullptr ? kHost : allocation->device;
  if (allocation == nullptr || actual != device) {
    demand(false, "{} uses memory of {} as if it were of {}", what, owner(actual), owner(device));
  }
  const int64_t excess = static_cast<const std::byte*>(address) + bytes - allocation->span.end;
  demand(excess <= 0, "{} goes {} bytes past the end of an allocation", what, excess);
  return *allocation;
}

CUstream_st& Machine::stream(cudaStream_t handle) {
  demand(streams.contains(handle), "the default stream, or one that has been destroyed, is used");
  return *handle;
}

CUstream_st& Machine::begin_work(cudaStream_t handle) {
  CUstream_st& queue = stream(handle);
  demand(queue.device == this_thread().device, "a stream of GPU {} is given work while GPU {} is current", queue.device,
         this_thread().device);
  demand(!queue.capture, "a graph may hold only launches and copies of one GPU");
  queue.clock.join(host);
  queue.clock.ticks[queue.slot] = ++issued.ticks[queue.slot];
  return queue;
}

CUstream_st& Machine::begin_call(cudaStream_t handle) {
  CUstream_st& queue = begin_work(handle);
  ++counts.host_calls[queue.device];
  return queue;
}

void Machine::submit(cudaStream_t handle, Work work) {
  const CUstream_st& queue = stream(handle);
  if (!queue.capture) return work(begin_call(handle));
  demand(queue.device == this_thread().device, "a stream captures while another GPU is current");
  queue.capture->nodes.push_back(std::move(work));
}

void Machine::demand_may_synchronize(std::string_view what) const {
  demand(this_thread().capturing == nullptr, "{} during a capture", what);
  demand(threads_in_collectives == 0, "{} while another thread is in a collective, which can deadlock", what);
}

void Machine::use(const CUstream_st& stream, Allocation& allocation, Span span, std::string_view what) {
  for (auto& [slot, uses] : allocation.uses) {
    while (!uses.empty() && uses.front().tick <= host.at(slot)) uses.pop_front();
    for (auto use = uses.rbegin(); use != uses.rend() && use->tick > stream.clock.at(slot); ++use) {
      const bool overlap = use->span.begin < span.end && span.begin < use->span.end;
      demand(!(overlap && (span.written || use->span.written)),
             "{} {} bytes that another stream {}, with no event between them", what, span.written ? "writes" : "reads",
             use->span.written ? "writes" : "reads");
    }
  }
  allocation.uses[stream.slot].push_back({span, stream.clock.at(stream.slot)});
}

void Machine::use(const CUstream_st& stream, const void* address, int64_t bytes, bool written, std::string_view what) {
  if (bytes == 0) return;
  const auto* begin = static_cast<const std::byte*>(address);
  use(stream, locate(address, bytes, stream.device, what), {begin, begin + bytes, written}, what);
}

void demand_aligned(const void* address, int64_t alignment, std::string_view what) {
  demand(reinterpret_cast<uintptr_t>(address) % alignment == 0, "{} is not aligned to {} bytes", what, alignment);
}

double read_element(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::f32) return static_cast<const float*>(data)[index];
  if (dtype == DType::f64) return static_cast<const double*>(data)[index];
  if (dtype == DType::i64) return static_cast<double>(static_cast<const int64_t*>(data)[index]);
  return (dtype == DType::bf16 ? from_bf16 : from_f16)(static_cast<const uint16_t*>(data)[index]);
}

void write_element(void* data, DType dtype, int64_t index, double value) {
  if (dtype == DType::f32) {
    static_cast<float*>(data)[index] = static_cast<float>(value);
  } else if (dtype == DType::f64) {
    static_cast<double*>(data)[index] = value;
  } else if (dtype == DType::i64) {
    static_cast<int64_t*>(data)[index] = static_cast<int64_t>(value);
  } else {
    static_cast<uint16_t*>(data)[index] = (dtype == DType::bf16 ? to_bf16 : to_f16)(static_cast<float>(value));
  }
}

double to_tf32(double value) {
  if (!std::isfinite(value)) return value;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(static_cast<float>(value)) + 0x1000U) & ~0x1fffU);
}

}  // namespace ortrain::stand_in
