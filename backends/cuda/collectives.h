// NCCL. One thread makes the first call for all GPUs of a group, which connects them; later each may have its own.
#pragma once

#include <map>

#include "backends/cuda/stream.h"

struct ncclComm;

namespace ortrain::cuda {

class Collectives {
 public:
  explicit Collectives(std::shared_ptr<Devices> devices) : devices_(std::move(devices)) {}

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
  void require_sound_sums(const Communicators& communicators, const GpuWorld& world);
  void patrol(const std::stop_token& stop, const Communicators& communicators);

  std::shared_ptr<Devices> devices_;
  std::list<Communicators> communicators_;
  std::map<std::vector<int>, Communicators> groups_;
  Communicators world_;
  std::vector<std::jthread> patrols_;  // Last, since they look at the communicators.
};

}  // namespace ortrain::cuda
