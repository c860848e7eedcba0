#include "backends/cpu/channel_sums.h"

namespace ortrain::cpu {

ChannelSums::ChannelSums(const Operand& result, int64_t strands)
    : strands_(strands), samples_(result.region.front().size()), channels_(result.region.back().size()) {}

void ChannelSums::clear(double* partials, int64_t strand) const {
  std::fill_n(of(partials, strand, 0), samples_ * 2 * channels_, 0.0);
}

void ChannelSums::merge(double* partials, const KernelArguments& arguments) const {
  for (int64_t sample = 0; sample < samples_; ++sample) {
    double* total = of(partials, 0, sample);
    for (int64_t strand = 1; strand < strands_; ++strand) {
      const double* part = of(partials, strand, sample);
#pragma omp simd
      for (int64_t i = 0; i < 2 * channels_; ++i) total[i] += part[i];
    }
    for (int which = 0; which < 2; ++which) {
      auto* result = static_cast<double*>(arguments.outputs[arguments.outputs.size() - 2 + which]);
      std::copy_n(total + which * channels_, channels_, result + sample * channels_);
    }
  }
}

}  // namespace ortrain::cpu
