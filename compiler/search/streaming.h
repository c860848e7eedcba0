// Lowers a step's peak memory little by little, by cutting stages into more pieces and spilling values.
#pragma once

#include <vector>

#include "compiler/split/stages.h"

namespace ortrain {

// Works on an estimate of each device's memory in each stage. Its moves depend on how the devices' budgets compare,
// but not on how large they are.
class StreamingSearch {
 public:
  // `weights` scales each device's bytes, so that a device with a smaller budget counts as fuller.
  StreamingSearch(const Graph& graph, const GraphAxes& axes, const Placement& placement,
                  const std::vector<DeviceInfo>& devices, std::vector<double> weights, int64_t host_bytes);

  const Staging& staging() const { return staging_; }
  // The most weighted bytes on any device in any stage.
  double peak() const { return fullest().bytes; }
  // Makes one move where memory is fullest. False if none is left.
  bool relieve();

 private:
  struct Spot {
    int stage = 0;
    int device = 0;
    double bytes = 0;
  };

  // A value that waits between stages.
  struct Tenant {
    ValueId value = kNoValue;
    std::vector<double> bytes;  // By device.
    std::vector<int> stages;    // Those that touch it, ascending.
    bool can_spill = false;
  };

  void split_mixed_stages(const Placement& placement);
  void measure(const Graph& graph, const GraphAxes& axes, const Placement& placement);
  Spot fullest() const;
  bool cut_finer(int stage);
  bool spill_one(const Spot& spot);

  std::vector<DeviceInfo> devices_;
  std::vector<double> weights_;
  int64_t host_bytes_left_;
  Staging staging_;
  std::vector<Tenant> tenants_;
  // By stage and device: what stays for the whole stage, and what passes through in pieces.
  std::vector<std::vector<double>> resident_;
  std::vector<std::vector<double>> passing_;
  std::vector<int64_t> most_pieces_;
};

}  // namespace ortrain
