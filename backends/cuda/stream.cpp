#include "backends/cuda/stream.h"

#include <utility>

#include "backends/cuda/cublas.h"
#include "backends/cuda/cudnn.h"
#include "runtime/units.h"

namespace ortrain::cuda {
namespace {

class CudaGraph final : public Recording {
 public:
  CudaGraph(CudaStream& stream, cudaGraph_t graph) : stream_(stream) {
    cudaGraphExec_t executable = nullptr;
    require(cudaGraphInstantiate(&executable, graph, 0), "preparing a graph");
    executable_ = owned_on(stream.gpu(), executable, cudaGraphExecDestroy);
    // Otherwise the first launch would allocate, which can deadlock with another thread's collective.
    require(cudaGraphUpload(executable, stream.handle()), "preparing a graph");
  }

  void replay() override {
    on_gpu(stream_.gpu(), [&] { require(cudaGraphLaunch(executable_.get(), stream_.handle()), "launching a graph"); });
  }

 private:
  CudaStream& stream_;
  std::shared_ptr<CUgraphExec_st> executable_;
};

}  // namespace

Devices::Devices(std::vector<Gpu> chosen) : gpus(std::move(chosen)) {
  if (gpus.front().is_described()) return;
  const auto alarm = std::make_shared<Alarm>();
  for (Gpu& gpu : gpus) gpu.alarm = alarm;
}

Memory allocate_on(const Gpu& gpu, int64_t bytes) {
  return on_gpu(gpu, [&] {
    void* data = nullptr;
    require(cudaMalloc(&data, std::max<int64_t>(bytes, 1)), "allocating " + format_bytes(bytes));
    return owned_on(gpu, static_cast<std::byte*>(data), cudaFree);
  });
}

Memory allocate_pinned(const Gpu& gpu, int64_t bytes) {
  return on_gpu(gpu, [&] {
    void* data = nullptr;
    const cudaError_t status = cudaHostAlloc(&data, std::max<int64_t>(bytes, 1), cudaHostAllocPortable);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      fail("the host cannot pin {} of memory. Give a smaller --host-memory.", format_bytes(bytes));
    }
    require(status, "pinning host memory");
    return owned_on(gpu, static_cast<std::byte*>(data), cudaFreeHost);
  });
}

void Failure::run(const std::function<void()>& function) noexcept {
  if (const std::lock_guard lock(mutex_); first_) return;
  try {
    function();
  } catch (...) {
    const std::lock_guard lock(mutex_);
    if (!first_) first_ = std::current_exception();
  }
}

void Failure::rethrow() {
  const std::lock_guard lock(mutex_);
  if (first_) std::rethrow_exception(std::exchange(first_, nullptr));
}

CudaEvent::CudaEvent(std::shared_ptr<Devices> devices, int device, bool timed)
    : devices_(std::move(devices)), gpu_(devices_->gpus.at(device)) {
  event_ = on_gpu(gpu_, [&] {
    cudaEvent_t event = nullptr;
    // A thread that waits sleeps, and leaves its core to the feed and to NCCL.
    const unsigned flags = timed ? cudaEventDefault : cudaEventDisableTiming | cudaEventBlockingSync;
    require(cudaEventCreateWithFlags(&event, flags), "making an event");
    return owned_on(gpu_, event, cudaEventDestroy);
  });
}

bool CudaEvent::is_reached() const {
  return on_gpu(gpu_, [&] {
    const cudaError_t status = cudaEventQuery(handle());
    if (status != cudaErrorNotReady) require(status, "running a step");
    return status == cudaSuccess;
  });
}

void CudaEvent::synchronize() {
  on_gpu(gpu_, [&] { require(cudaEventSynchronize(handle()), "running a step"); });
  devices_->failure.rethrow();
}

double CudaEvent::seconds_since(const Event& earlier) const {
  float milliseconds = 0;
  on_gpu(gpu_, [&] {
    require(cudaEventElapsedTime(&milliseconds, static_cast<const CudaEvent&>(earlier).handle(), handle()),
            "reading a time");
  });
  return milliseconds * 1e-3;
}

CudaStream::CudaStream(std::shared_ptr<Devices> devices, int device, bool urgent)
    : devices_(std::move(devices)), device_(device), gpu_(devices_->gpus.at(device)) {
  stream_ = on_gpu(gpu_, [&] {
    cudaStream_t stream = nullptr;
    // Lower numbers go first, and CUDA clamps them to the GPU's range.
    require(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? -1 : 0), "making a stream");
    // Host code that is still queued must not outlive what it refers to.
    return owned_on(gpu_, stream, [](cudaStream_t held) {
      cudaStreamSynchronize(held);
      cudaStreamDestroy(held);
    });
  });
}

cudnnContext* CudaStream::cudnn() {
  if (!cudnn_) cudnn_ = make_cudnn_handle(gpu_, handle());
  return cudnn_.get();
}

cublasContext* CudaStream::cublas() {
  if (!cublas_) cublas_ = make_cublas_handle(gpu_, handle());
  return cublas_.get();
}

void CudaStream::record(Event& event) {
  on_gpu(gpu_,
         [&] { require(cudaEventRecord(static_cast<CudaEvent&>(event).handle(), handle()), "recording an event"); });
}

void CudaStream::wait(const Event& event) {
  on_gpu(gpu_, [&] {
    require(cudaStreamWaitEvent(handle(), static_cast<const CudaEvent&>(event).handle(), 0), "waiting for an event");
  });
}

void CudaStream::copy(void* target, int target_device, const void* source, int source_device, int64_t bytes) {
  if (bytes == 0) return;
  if (target_device == kHost || source_device == kHost) {
    cudaMemcpyKind kind = target_device == kHost ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice;
    if (target_device == source_device) kind = cudaMemcpyHostToHost;
    return on_gpu(gpu_,
                  [&] { require(cudaMemcpyAsync(target, source, bytes, kind, handle()), "copying with the host"); });
  }
  const int to = devices_->gpus[target_device].ordinal;
  const int from = devices_->gpus[source_device].ordinal;
  on_gpu(gpu_, [&] {
    // Without peer access, CUDA takes a copy between two GPUs through the host.
    require(to == from ? cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, handle())
                       : cudaMemcpyPeerAsync(target, to, source, from, bytes, handle()),
            "copying between devices");
  });
}

void CudaStream::call(std::function<void()> function) {
  struct Call {
    Devices& devices;
    std::function<void()> function;
  };
  const auto run = [](void* data) {
    const std::unique_ptr<Call> call(static_cast<Call*>(data));
    const Gpu& gpu = call->devices.gpus.front();
    const Alarm::Armed busy(*gpu.alarm, gpu.name, nullptr);
    call->devices.failure.run(call->function);
  };
  on_gpu(gpu_, [&] {
    auto* call = new Call{*devices_, std::move(function)};
    const cudaError_t status = cudaLaunchHostFunc(handle(), run, call);
    if (status != cudaSuccess) delete call;
    require(status, "queueing host code");
  });
}

void CudaStream::synchronize() {
  on_gpu(gpu_, [&] { require(cudaStreamSynchronize(handle()), "running a step"); });
  devices_->failure.rethrow();
}

std::unique_ptr<Recording> CudaStream::capture(const std::function<void()>& enqueue) {
  const CurrentGpu current(gpu_);
  try {
    // In this mode, other threads may go on calling CUDA.
    require(cudaStreamBeginCapture(handle(), cudaStreamCaptureModeThreadLocal), "capturing a graph");
    std::exception_ptr failure;
    try {
      enqueue();
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t captured = nullptr;
    require(cudaStreamEndCapture(handle(), &captured), "capturing a graph");
    const std::shared_ptr<CUgraph_st> graph = owned_on(gpu_, captured, cudaGraphDestroy);
    if (failure) std::rethrow_exception(failure);
    return std::make_unique<CudaGraph>(*this, captured);
  } catch (const Error&) {
    // None of the work has run. A GPU that has failed for good will say so at the next call.
    return nullptr;
  }
}

}  // namespace ortrain::cuda
