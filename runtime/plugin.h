// The GPU back end as a plug-in, so that the same program starts on a machine with no driver and no CUDA libraries.
#pragma once

#include "runtime/backend.h"

namespace ortrain {

// What the machine has.
struct GpuInventory {
  std::vector<std::pair<std::string, std::string>> versions;  // {"cuDNN", "9.19.0"}; the driver only if there is one.
  std::vector<DeviceInfo> devices;                            // Named "cuda:0", "cuda:1", ...
  std::string why_unavailable;                                // If there are none: the cause and a way forward.
};

// The GPUs of all processes, numbered so that each process's are consecutive and in the order of its devices().
struct GpuWorld {
  int first_device = 0;  // The number of this process's first.
  int device_count = 0;
  // Replaces the bytes with those of the process that holds device 0.
  std::function<void(void* data, int64_t bytes)> broadcast;
};

// One end of a copy between two GPUs of the world. Ends between the same two devices pair up in order.
struct GpuTransfer {
  enum class Direction { send, receive };

  Direction direction = Direction::send;
  Stream* stream = nullptr;  // Of the device of this process that holds `data`.
  void* data = nullptr;
  int64_t bytes = 0;
  int peer = 0;  // By its number in the world.
};

// A GPU's kernels can be tried before they are trusted, if the GPU is there and its back end still open.
class GpuKernel : public Kernel {
 public:
  virtual const KernelRequest& request() const = 0;
  // Whether a library does its arithmetic, which rounds long sums as it likes.
  virtual bool calls_library() const = 0;
  // Compares the library's engines in it with their definition. False if one has failed: it is then barred, and the
  // kernel must be made again.
  virtual bool engines_pass() const = 0;
};

// Backend's own functions only ever see this process's devices, numbered from 0.
class GpuBackend : public Backend {
 public:
  // All processes call this together, once. No GPU may be in the world twice.
  virtual void join(const GpuWorld& world) = 0;
  // Over every device of the world. The members are this process's, all of them.
  virtual void all_reduce_world(const std::vector<CollectiveTensor>& tensors,
                                const std::vector<CollectiveMember>& members) = 0;
  // A send and its receive block their streams until they meet, so ends that depend on each other go in one call,
  // unless all processes issue their transfers in one common order.
  virtual void transfer(const std::vector<GpuTransfer>& transfers) = 0;
};

class GpuPlugin {
 public:
  virtual ~GpuPlugin() = default;

  virtual GpuInventory inventory() const = 0;
  // The GPUs that can be planned for without being there: "h100", "a100", "gpu", ...
  virtual std::vector<std::string> described_names() const = 0;
  // `names` are all like "cuda:0", which may repeat, or all described ones. Both functions throw an Error for a name
  // that is neither or a GPU that is not there, and open() also for a precision that a device lacks.
  virtual Precision default_precision(const std::vector<std::string>& names) const = 0;
  virtual std::unique_ptr<GpuBackend> open(const std::vector<std::string>& names,
                                           const BackendOptions& options) const = 0;
};

// The file lies in ../lib from the program, and is never unloaded. Loading it takes 0.15 s and 200 MiB, so look for
// kGpuDriverFile first unless the user has named GPUs. If loading fails, dlerror() names the missing library.
inline constexpr const char* kGpuPluginFile = "libortrain_cuda.so";
inline constexpr const char* kGpuDriverFile = "libcuda.so.1";
inline constexpr const char* kGpuPluginSymbol = "ortrain_gpu_plugin";
// Goes up whenever this header, backend.h or an op's layout changes.
inline constexpr int kGpuPluginVersion = 3;

// Null if the plug-in was built for another version.
extern "C" const GpuPlugin* ortrain_gpu_plugin(int version);

}  // namespace ortrain
