// The stand-in's state, and its checks of memory and of the order of work.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "backends/cuda/gpu.h"
#include "runtime/error.h"
#include "tests/cuda/stand_in/control.h"

namespace ortrain::stand_in {

// For each stream, by its slot, how many of its operations are known to be over.
struct Clock {
  std::vector<int64_t> ticks;

  int64_t at(size_t slot) const { return slot < ticks.size() ? ticks[slot] : 0; }
  void join(const Clock& other);
};

// A launch or a copy, with all its arguments as they were at the call.
using Work = std::function<void(const CUstream_st& stream)>;

}  // namespace ortrain::stand_in

struct CUgraph_st {
  int device = 0;
  std::vector<ortrain::stand_in::Work> nodes;
  std::string breach;  // What has spoilt its capture.
};

struct CUstream_st {
  int device = 0;
  size_t slot = 0;
  ortrain::stand_in::Clock clock;
  bool hangs = false;
  std::unique_ptr<CUgraph_st> capture;
};

struct CUevent_st {
  int device = 0;
  bool timed = false;
  bool recorded = false;
  bool hangs = false;
  ortrain::stand_in::Clock clock;
  std::chrono::steady_clock::time_point time;
};

namespace ortrain::stand_in {

class Breach : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
void demand(bool contract, fmt::format_string<Args...> pattern, Args&&... args) {
  if (!contract) throw Breach("stand-in: " + text(pattern, std::forward<Args>(args)...));
}

struct Span {
  const std::byte* begin = nullptr;
  const std::byte* end = nullptr;
  bool written = false;
};

struct Allocation {
  struct Use {
    Span span;
    int64_t tick;
  };

  int device = kHost;
  Span span;
  std::map<size_t, std::deque<Use>> uses;  // By the stream's slot, oldest first.
};

struct Machine {
  std::recursive_mutex mutex;
  Settings settings;
  Counts counts;
  std::map<const std::byte*, Allocation> allocations;
  std::set<CUstream_st*> streams;
  std::set<CUevent_st*> events;
  std::set<std::pair<int, int>> peers;
  Clock issued;
  Clock host;  // What the host has waited for.
  // Threads that are in a collective with other threads of their process.
  int threads_in_collectives = 0;

  cuda::Gpu gpu() const;
  // Null if the address is in none.
  Allocation* find(const void* address);
  // The allocation that holds all the bytes, which must be of the given device.
  Allocation& locate(const void* address, int64_t bytes, int device, std::string_view what);
  CUstream_st& stream(cudaStream_t handle);
  // Begins the stream's next operation. Its device must be current, and it may not be capturing.
  CUstream_st& begin_work(cudaStream_t handle);
  // The same, counted as a call of the host.
  CUstream_st& begin_call(cudaStream_t handle);
  // Does the work, or keeps it if the stream is capturing.
  void submit(cudaStream_t handle, Work work);
  // For calls that may wait for the whole GPU: not during this thread's capture, or another's collective.
  void demand_may_synchronize(std::string_view what) const;
  // Notes that the stream's latest operation uses the bytes, which no other stream may be changing.
  void use(const CUstream_st& stream, Allocation& allocation, Span span, std::string_view what);
  // Both, for memory of the stream's own device.
  void use(const CUstream_st& stream, const void* address, int64_t bytes, bool written, std::string_view what);
};

Machine& machine();

struct ThreadState {
  int device = 0;
  bool in_host_function = false;
  CUgraph_st* capturing = nullptr;
  cudaError_t last_error = cudaSuccess;
  std::string last_breach;
};

ThreadState& this_thread();

// Runs the body of a library's function under the machine's lock, and turns a Breach into a status.
template <typename Status, typename Body>
Status guarded(Status success, Status failure, Body body) {
  try {
    demand(!this_thread().in_host_function, "a host function has called CUDA");
    const std::lock_guard lock(machine().mutex);
    body();
    return success;
  } catch (const Breach& breach) {
    this_thread().last_breach = breach.what();
    if (this_thread().capturing != nullptr) this_thread().capturing->breach = breach.what();
    return failure;
  }
}

inline constexpr cudaError_t kBreach = cudaErrorAssert;

inline cudaError_t remember(cudaError_t status) {
  if (status != cudaSuccess) this_thread().last_error = status;
  return status;
}

template <typename Body>
cudaError_t runtime_call(Body body) {
  return remember(guarded(cudaSuccess, kBreach, body));
}

void demand_aligned(const void* address, int64_t alignment, std::string_view what);

double read_element(const void* data, DType dtype, int64_t index);
void write_element(void* data, DType dtype, int64_t index, double value);
// What tensor cores see of an f32.
double to_tf32(double value);

}  // namespace ortrain::stand_in
