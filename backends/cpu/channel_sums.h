// Two sums for each channel, gathered by several threads with the same bits on every run.
#pragma once

#include <algorithm>

#include "runtime/backend.h"

namespace ortrain::cpu {

// The work is cut into a fixed number of strands. Each has its own sums, which are merged in order at the end.
class ChannelSums {
 public:
  ChannelSums() = default;  // Takes no sums.
  ChannelSums(const Operand& result, int64_t strands);

  // How many doubles the strands' sums take.
  int64_t size() const { return strands_ * samples_ * 2 * channels_; }
  void clear(double* partials, int64_t strand) const;
  // The first sums of a strand for a sample, which the second ones follow. Null if none are taken.
  double* of(double* partials, int64_t strand, int64_t sample) const {
    if (channels_ == 0) return nullptr;
    return partials + (strand * samples_ + (samples_ > 1 ? sample : 0)) * 2 * channels_;
  }
  // Into the kernel's last two outputs.
  void merge(double* partials, const KernelArguments& arguments) const;

 private:
  int64_t strands_ = 0;
  int64_t samples_ = 0;
  int64_t channels_ = 0;
};

// Enough strands that threads of unequal speed finish at about the same time.
inline int64_t strands_for(int64_t tasks, int workers) {
  return std::clamp<int64_t>(tasks, 1, workers == 1 ? 1 : std::max(32, 4 * workers));
}

}  // namespace ortrain::cpu
