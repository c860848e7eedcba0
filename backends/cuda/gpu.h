// What is known of a GPU, be it in this machine or only described.
#pragma once

#include "runtime/plugin.h"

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

  bool is_described() const { return ordinal == kDescribed; }
  std::vector<Precision> precisions() const;
  DeviceInfo info(Precision precision) const;
};

std::vector<Gpu> described_gpus();
GpuInventory take_inventory();
// Throws an Error unless the names are all of GPUs that are there, or all of described ones.
std::vector<Gpu> find_gpus(const std::vector<std::string>& names);

// Makes the GPU the one that this thread's calls go to. Throws an Error if it is only described.
void make_current(const Gpu& gpu);

}  // namespace ortrain::cuda
