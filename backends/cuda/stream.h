// CUDA's memory, events and streams behind the back end's interfaces.
#pragma once

#include <exception>
#include <mutex>

#include "backends/cuda/gpu.h"
#include "backends/cuda/status.h"
#include "runtime/error.h"

struct cudnnContext;
struct cublasContext;

namespace ortrain::cuda {

// Runs `action` with the GPU current, and puts the GPU's name, and the layer's if any, in front of its Errors.
template <typename Action>
auto on_gpu(const Gpu& gpu, Action action, std::string_view layer = {}) {
  try {
    const CurrentGpu current(gpu);
    return action();
  } catch (const Error& error) {
    if (gpu.is_described()) throw;
    if (layer.empty()) fail("{}: {}", gpu.name, error.what());
    fail("{}, layer '{}': {}", gpu.name, layer, error.what());
  }
}

Memory allocate_on(const Gpu& gpu, int64_t bytes);
// Pinned for all GPUs.
Memory allocate_pinned(const Gpu& gpu, int64_t bytes);

// The first thing that host code in any stream threw. Later host code is skipped until someone has heard of it.
class Failure {
 public:
  void run(const std::function<void()>& function) noexcept;
  void rethrow();

 private:
  std::mutex mutex_;
  std::exception_ptr first_;
};

// What a back end's streams and events share, and keep alive.
struct Devices {
  explicit Devices(std::vector<Gpu> chosen);

  std::vector<Gpu> gpus;
  Failure failure;
};

class CudaEvent final : public Event {
 public:
  CudaEvent(std::shared_ptr<Devices> devices, int device, bool timed);

  cudaEvent_t handle() const { return event_.get(); }
  bool is_reached() const override;
  void synchronize() override;
  double seconds_since(const Event& earlier) const override;

 private:
  std::shared_ptr<Devices> devices_;
  const Gpu& gpu_;
  std::shared_ptr<CUevent_st> event_;
};

class CudaStream final : public Stream {
 public:
  CudaStream(std::shared_ptr<Devices> devices, int device, bool urgent = false);

  int device() const { return device_; }
  const Gpu& gpu() const { return gpu_; }
  cudaStream_t handle() const { return stream_.get(); }
  // The libraries' handles for this stream, made at the first call. The GPU must be current.
  cudnnContext* cudnn();
  cublasContext* cublas();

  void record(Event& event) override;
  void wait(const Event& event) override;
  void copy(void* target, int target_device, const void* source, int source_device, int64_t bytes) override;
  void call(std::function<void()> function) override;
  void synchronize() override;
  std::unique_ptr<Recording> capture(const std::function<void()>& enqueue) override;

 private:
  std::shared_ptr<Devices> devices_;
  int device_;
  const Gpu& gpu_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<cudnnContext> cudnn_;
  std::shared_ptr<cublasContext> cublas_;
};

// Owns a handle of the current GPU. A failure to release it has no one to tell, and is reported by any later call.
template <typename T, typename Release>
std::shared_ptr<T> owned_on(const Gpu& gpu, T* handle, Release release) {
  return {handle, [gpu, release](T* held) {
            try {
              const CurrentGpu current(gpu, "releasing what it holds");
              release(held);
            } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
            }
          }};
}

}  // namespace ortrain::cuda
