#include "backends/cuda/gpu.h"

#include <cublas_v2.h>
#include <cuda.h>
#include <cudnn_graph.h>
#include <dlfcn.h>
#include <nccl.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "backends/cuda/status.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain::cuda {
namespace {

constexpr int kOldestCapability = 75;
// The versions that have been tried. cuDNN 9.8 to 9.15 has 3-D kernels that are silently wrong.
constexpr size_t kOldestCudnn = 91900;
constexpr int kOldestNccl = 22800;

std::string cuda_version(int number) { return text("{}.{}", number / 1000, number % 1000 / 10); }
std::string library_version(size_t number) {
  return text("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

int nccl_version() {
  int version = 0;
  return ncclGetVersion(&version) == ncclSuccess ? version : 0;
}

int cublas_version() {
  int version = 0;
  for (const libraryPropertyType part : {MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL}) {
    int value = 0;
    if (cublasGetProperty(part, &value) != CUBLAS_STATUS_SUCCESS) return 0;
    version = version * 100 + value;
  }
  return version;
}

// 0 if there is no driver.
int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

// Another package may have loaded its own copy first, as PyTorch does.
void require_version(const char* library, const void* function, size_t version, size_t oldest) {
  if (version >= oldest) return;
  Dl_info loaded{.dli_fname = ""};
  dladdr(function, &loaded);
  fail(
      "{} {} is too old ('{}'). Put {} or later first in LD_LIBRARY_PATH. If it is PyTorch's, update that, or use "
      "ortrain in another process.",
      library, library_version(version), loaded.dli_fname, library_version(oldest));
}

void require_libraries() {
  require_version("cuDNN", reinterpret_cast<const void*>(&cudnnGetErrorString), cudnnGetVersion(), kOldestCudnn);
  require_version("NCCL", reinterpret_cast<const void*>(&ncclGetVersion), nccl_version(), kOldestNccl);
}

int count_gpus() {
  const int driver = driver_version();
  if (driver == 0) fail("No NVIDIA driver is loaded. Install one, or in a container pass --gpus all.");
  if (driver / 1000 < CUDART_VERSION / 1000) {
    fail("The NVIDIA driver is for CUDA {}, and this program needs CUDA {}. Update the driver.", cuda_version(driver),
         cuda_version(CUDART_VERSION));
  }
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaErrorNoDevice) {
    require(status, "looking for GPUs");
  }
  if (count == 0) fail("The NVIDIA driver sees no GPU. Look at nvidia-smi and at CUDA_VISIBLE_DEVICES.");
  return count;
}

Gpu query(int ordinal, int count) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    require(cudaDeviceGetAttribute(&value, which, ordinal), "reading a GPU's properties");
    return value;
  };
  cudaDeviceProp properties{};
  require(cudaGetDeviceProperties(&properties, ordinal), "reading a GPU's properties");
  // Atomics reach another GPU over NVLink, and not over PCIe.
  int peer_atomics = 0;
  if (count > 1) {
    require(
        cudaDeviceGetP2PAttribute(&peer_atomics, cudaDevP2PAttrNativeAtomicSupported, ordinal, (ordinal + 1) % count),
        "reading a GPU's links");
  }
  std::string uuid;
  for (const char byte : properties.uuid.bytes) uuid += text("{:02x}", static_cast<unsigned char>(byte));
  return {.name = text("cuda:{}", ordinal),
          .model = properties.name,
          .capability = properties.major * 10 + properties.minor,
          .multiprocessors = properties.multiProcessorCount,
          .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
          .cache_bytes = properties.l2CacheSize,
          .shared_bytes_per_block = static_cast<int>(properties.sharedMemPerBlockOptin),
          .threads_per_multiprocessor = properties.maxThreadsPerMultiProcessor,
          .clock_khz = attribute(cudaDevAttrClockRate),
          .memory_clock_khz = attribute(cudaDevAttrMemoryClockRate),
          .memory_bus_bits = properties.memoryBusWidth,
          .has_nvlink = peer_atomics != 0,
          .ordinal = ordinal,
          .uuid = uuid};
}

// Throws an Error that says why, if there are none.
std::vector<Gpu> present_gpus() {
  const int count = count_gpus();
  require_libraries();
  std::vector<Gpu> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) gpus.push_back(query(ordinal, count));
  const std::string first_model = gpus.front().model;
  std::erase_if(gpus, [](const Gpu& gpu) { return gpu.capability < kOldestCapability; });
  if (gpus.empty()) fail("The {} is too old: the oldest GPUs that work are Turing's (sm_75).", first_model);
  return gpus;
}

std::string list_names(const std::vector<Gpu>& gpus) {
  std::string names;
  for (const Gpu& gpu : gpus) names += (names.empty() ? "" : ", ") + gpu.name;
  return names;
}

// The peak for one multiprocessor in one clock, with sums in f32.
double flops_per_clock(const Gpu& gpu, Precision precision) {
  const int capability = gpu.capability;
  if (precision == Precision::fp32) return capability <= 80 ? 128 : 256;
  // A GeForce sums in f32 at half the rate of its professional twin.
  double narrow = gpu.model.find("GeForce") != std::string::npos ? 512 : 1024;
  if (capability == 80) narrow = 2048;
  if (capability == 90) narrow = 4096;
  if (capability / 10 == 10) narrow = 8192;
  return precision == Precision::tf32 ? narrow / 2 : narrow;
}

// One way.
double nvlink_bytes_per_second(int capability) {
  if (capability == 70) return 150e9;
  if (capability == 80) return 300e9;
  if (capability == 90) return 450e9;
  return capability / 10 == 10 ? 900e9 : 50e9;
}

// cudaSetDevice() cannot undo itself: it would make a context on GPU 0 for a thread that had none.
struct Contexts {
  decltype(&cuCtxGetCurrent) get;
  decltype(&cuCtxSetCurrent) set;
};

template <typename Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  require(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "looking into the driver");
  if (function == nullptr) fail("the NVIDIA driver has no {}. Update it.", name);
  return reinterpret_cast<Function>(function);
}

const Contexts& contexts() {
  static const Contexts functions{driver_function<decltype(Contexts::get)>("cuCtxGetCurrent"),
                                  driver_function<decltype(Contexts::set)>("cuCtxSetCurrent")};
  return functions;
}

Alarm& alarm_of(const Gpu& gpu) {
  if (gpu.is_described()) {
    fail("'{}' is only a description, good for planning. To run, name a device from `ortrain devices`.", gpu.name);
  }
  return *gpu.alarm;
}

// The driver's own release, which cudaDriverGetVersion() does not tell, and the file that holds our kernels.
std::string software() {
  std::string driver;
  std::getline(std::ifstream("/proc/driver/nvidia/version"), driver);
  Dl_info plugin{};
  struct stat file{};
  if (dladdr(reinterpret_cast<const void*>(&ortrain_gpu_plugin), &plugin) != 0) stat(plugin.dli_fname, &file);
  return text("driver {} {}; cuDNN {}; cuBLAS {}; ortrain {} {}", driver_version(), driver, cudnnGetVersion(),
              cublas_version(), file.st_size, file.st_mtime);
}

}  // namespace

std::vector<Precision> Gpu::precisions() const {
  if (capability < 80) return {Precision::fp32, Precision::fp16};
  return {Precision::fp32, Precision::tf32, Precision::bf16, Precision::fp16};
}

// Peak rates, times the shares of them that large convolutions and copies are assumed to reach.
DeviceInfo Gpu::info(Precision precision) const {
  constexpr double kArithmeticShare = 0.5;
  constexpr double kTransferShare = 0.8;
  const double pcie = kTransferShare * (capability >= 90 ? 63e9 : capability >= 80 ? 31.5e9 : 15.75e9);
  return {.name = name,
          .model = model,
          .memory_bytes = memory_bytes,
          .is_only_described = is_described(),
          .replays = true,
          .uuid = uuid,
          .fingerprint = is_described() ? "" : text("{}, {} multiprocessors; {}", model, multiprocessors, software()),
          .precisions = precisions(),
          .flops_per_second = kArithmeticShare * flops_per_clock(*this, precision) * multiprocessors * clock_khz * 1e3,
          .memory_bytes_per_second = kTransferShare * 2 * memory_clock_khz * 1e3 * memory_bus_bits / 8,
          .link_bytes_per_second = has_nvlink ? kTransferShare * nvlink_bytes_per_second(capability) : pcie,
          .link_latency_seconds = has_nvlink ? 8e-6 : 15e-6,
          .host_bytes_per_second = pcie,
          .launch_seconds = 4e-6};
}

std::vector<Gpu> described_gpus() {
  constexpr int64_t kMB = 1000000;
  return {
      {"h100", "NVIDIA H100 80GB HBM3", 90, 132, 85000 * kMB, 50 * kMiB, 232448, 2048, 1980000, 2619000, 5120, true},
      {"h200", "NVIDIA H200", 90, 132, 150000 * kMB, 50 * kMiB, 232448, 2048, 1980000, 3201000, 6016, true},
      {"b200", "NVIDIA B200", 100, 148, 191000 * kMB, 126 * kMiB, 232448, 2048, 1965000, 3996000, 7680, true},
      {"a100", "NVIDIA A100-SXM4-80GB", 80, 108, 85000 * kMB, 40 * kMiB, 166912, 2048, 1410000, 1593000, 5120, true},
      {"a100-40gb", "NVIDIA A100-SXM4-40GB", 80, 108, 42300 * kMB, 40 * kMiB, 166912, 2048, 1410000, 1215000, 5120,
       true},
      {"a10", "NVIDIA A10", 86, 72, 23700 * kMB, 6 * kMiB, 101376, 1536, 1695000, 6251000, 384, false},
      {"l4", "NVIDIA L4", 89, 58, 23600 * kMB, 48 * kMiB, 101376, 1536, 2040000, 6251000, 192, false},
      {"l40s", "NVIDIA L40S", 89, 142, 47600 * kMB, 96 * kMiB, 101376, 1536, 2520000, 9001000, 384, false},
      {"t4", "Tesla T4", 75, 40, 15600 * kMB, 4 * kMiB, 65536, 1024, 1590000, 5001000, 256, false},
      {"v100", "Tesla V100-SXM2-16GB", 70, 80, 16900 * kMB, 6 * kMiB, 98304, 2048, 1530000, 877000, 4096, true},
      {"v100-32gb", "Tesla V100-SXM2-32GB", 70, 80, 34000 * kMB, 6 * kMiB, 98304, 2048, 1530000, 877000, 4096, true},
      {"rtx3090", "NVIDIA GeForce RTX 3090", 86, 82, 25300 * kMB, 6 * kMiB, 101376, 1536, 1695000, 9751000, 384, false},
      {"rtx4080", "NVIDIA GeForce RTX 4080", 89, 76, 16800 * kMB, 64 * kMiB, 101376, 1536, 2505000, 11201000, 256,
       false},
      {"rtx4090", "NVIDIA GeForce RTX 4090", 89, 128, 25300 * kMB, 72 * kMiB, 101376, 1536, 2520000, 10501000, 384,
       false},
      {"rtx5080", "NVIDIA GeForce RTX 5080", 120, 84, 16600 * kMB, 64 * kMiB, 101376, 1536, 2617000, 15001000, 256,
       false},
      {"rtx5090", "NVIDIA GeForce RTX 5090", 120, 170, 33600 * kMB, 96 * kMiB, 101376, 1536, 2407000, 14001000, 512,
       false},
      {"gpu", "a mid-range GPU (sm_86)", 86, 72, 24 * kGiB, 6 * kMiB, 101376, 1536, 1695000, 6251000, 384, false},
  };
}

GpuInventory take_inventory() {
  GpuInventory inventory;
  if (const int driver = driver_version())
    inventory.versions.emplace_back("driver", "for CUDA " + cuda_version(driver));
  inventory.versions.emplace_back("CUDA", cuda_version(CUDART_VERSION));
  inventory.versions.emplace_back("cuDNN", library_version(cudnnGetVersion()));
  inventory.versions.emplace_back("cuBLAS", library_version(cublas_version()));
  inventory.versions.emplace_back("NCCL", library_version(nccl_version()));
  try {
    for (const Gpu& gpu : present_gpus()) inventory.devices.push_back(gpu.info(Precision::fp32));
  } catch (const Error& error) {
    inventory.why_unavailable = error.what();
  }
  return inventory;
}

std::vector<Gpu> find_gpus(const std::vector<std::string>& names) {
  const auto is_real = [](const std::string& name) { return name.starts_with("cuda:"); };
  const bool real = std::ranges::any_of(names, is_real);
  if (names.empty()) fail("no GPU is named. Give --devices cuda:0, for one.");
  if (real && !std::ranges::all_of(names, is_real)) {
    fail("{} cannot be used together with {}. Name only GPUs like cuda:0, or none.",
         *std::ranges::find_if(names, is_real), *std::ranges::find_if_not(names, is_real));
  }
  if (!real) require_libraries();
  std::vector<Gpu> known;
  try {
    known = real ? present_gpus() : described_gpus();
  } catch (const Error& error) {
    fail("cannot use {}. {}", names.front(), error.what());
  }
  std::vector<Gpu> gpus;
  for (const std::string& name : names) {
    const auto found = std::ranges::find(known, name, &Gpu::name);
    if (found == known.end()) {
      fail("there is no GPU '{}'. {} {}.", name, real ? "This machine has" : "Plans can be made for",
           list_names(known));
    }
    gpus.push_back(*found);
  }
  return gpus;
}

CurrentGpu::CurrentGpu(const Gpu& gpu, const char* what) : armed_(alarm_of(gpu), gpu.name, what) {
  contexts().get(&before_);
  require(cudaSetDevice(gpu.ordinal), "choosing the GPU");
}

CurrentGpu::~CurrentGpu() { contexts().set(before_); }

}  // namespace ortrain::cuda
