// NCCL, driven by one thread for all the GPUs of a process.
#pragma once

#include <map>

#include "backends/cuda/watchdog.h"

struct ncclComm;

namespace ortrain::cuda {

class Collectives {
 public:
  explicit Collectives(const std::shared_ptr<Devices>& devices) : devices_(devices), watchdog_(devices) {}

  // See Backend and GpuBackend.
  void all_reduce(const std::vector<CollectiveTensor>& tensors, const std::vector<CollectiveMember>& members);
  void join(const GpuWorld& world);
  void all_reduce_world(const std::vector<CollectiveTensor>& tensors, const std::vector<CollectiveMember>& members);
  void transfer(const std::vector<GpuTransfer>& transfers);

 private:
  using Communicators = std::map<int, std::shared_ptr<ncclComm>>;  // By device.

  Communicators connect(const std::vector<int>& devices, const GpuWorld& world);
  const Communicators& world() const;
  void reduce_over(const Communicators& communicators, const std::vector<CollectiveTensor>& tensors,
                   const std::vector<CollectiveMember>& members);
  void issue(const char* what, const Communicators& communicators, const std::vector<CudaStream*>& streams,
             const std::function<void()>& calls);

  std::shared_ptr<Devices> devices_;
  std::map<std::vector<int>, Communicators> groups_;
  Communicators world_;
  HostAlarm alarm_;
  Watchdog watchdog_;  // Last, since it looks at the communicators.
};

}  // namespace ortrain::cuda
