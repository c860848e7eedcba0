// What all the programs of a job ask of the machine.
#pragma once

#include "jobs/engine.h"

namespace ortrain {

class Demands {
 public:
  void add(const Plan& plan);
  // What a part of the work holds on the host beside its program, such as open images. The largest counts.
  void add_host_bytes(int64_t bytes) { most_host_bytes_ = std::max(most_host_bytes_, bytes); }
  // Throws an Error that names a budget which does for all of them.
  void require_fit() const;
  // The peak resident memory of this process, from what it holds now. `still_to_come` is what else the work will take.
  int64_t peak_bytes(Engine& engine, int64_t still_to_come) const;
  // With the most that any program asks of each device.
  const Plan& most() const { return most_; }

 private:
  Plan most_;
  int64_t most_host_bytes_ = 0;
  // Of each program, each device's arena and the bytes of all variables.
  std::vector<std::pair<std::vector<DevicePlan>, int64_t>> programs_;
};

// Of shapes such as [N, H, W, C], the indices of those to plan before a job begins, the largest first. Of very many,
// unless `all`, that is those which no other exceeds on every axis.
std::vector<size_t> worth_planning(const std::vector<Shape>& shapes, bool all);

}  // namespace ortrain
