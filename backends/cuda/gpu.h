// What is known of a GPU, be it in this machine or only described.
#pragma once

#include "backends/cuda/alarm.h"
#include "runtime/plugin.h"

struct CUctx_st;

namespace ortrain::cuda {

struct Gpu {
  static constexpr int kDescribed = -1;

  std::string name;
  std::string model;
  int capability = 0;  // 90 for sm_90.
  int multiprocessors = 0;
  int64_t memory_bytes = 0;
  int64_t cache_bytes = 0;
  int shared_bytes_per_block = 0;
  int threads_per_multiprocessor = 0;
  int clock_khz = 0;
  int memory_clock_khz = 0;
  int memory_bus_bits = 0;
  bool has_nvlink = false;
  int ordinal = kDescribed;  // CUDA's number for it.
  std::string uuid;
  std::shared_ptr<Alarm> alarm;  // Of the back end that has opened it.

  bool is_described() const { return ordinal == kDescribed; }
  std::vector<Precision> precisions() const;
  DeviceInfo info(Precision precision) const;
};

std::vector<Gpu> described_gpus();
GpuInventory take_inventory();
// Throws an Error unless the names are all of GPUs that are there, or all of described ones.
std::vector<Gpu> find_gpus(const std::vector<std::string>& names);

// While it lives, this thread's calls go to the GPU, under its alarm. Afterwards the thread has the CUDA context that
// it had before, or none, since it may be the user's and go on to call PyTorch.
class CurrentGpu {
 public:
  // Throws an Error if the GPU is only described, or has failed for good.
  explicit CurrentGpu(const Gpu& gpu, const char* what = "a call to CUDA");
  ~CurrentGpu();
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;

 private:
  Alarm::Armed armed_;
  CUctx_st* before_ = nullptr;
};

}  // namespace ortrain::cuda
