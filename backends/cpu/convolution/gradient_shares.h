// How workers share a weight's gradient, which is a sum over pixels or tiles.
#pragma once

#include <cmath>

#include "backends/cpu/convolution/product.h"
#include "backends/cpu/team.h"

namespace ortrain::cpu {

// A strand sums some of the items into a gradient of its own, and a split takes some of the filters.
struct GradientShares {
  GradientShares() = default;
  // Uses as many of the threads as the limit has room for.
  GradientShares(int threads, int64_t items, int64_t filters, int64_t task_bytes, int64_t strand_bytes, int64_t limit)
      : items(items), filters(filters) {
    for (int workers = threads; workers >= 1; --workers) {
      // Another strand costs work for every filter, and another split for every item, so they grow in that proportion.
      const int64_t most = std::min(items, 1 + limit / 2 / strand_bytes);
      strands = std::clamp<int64_t>(std::lround(std::sqrt(1.0 * workers * items / filters)), 1,
                                    std::min<int64_t>(workers, most));
      while (workers % strands != 0) --strands;
      splits = std::clamp<int64_t>(filters / kLine, 1, workers / strands);
      strands = std::min(workers / splits, most);
      if (tasks() * task_bytes + (strands - 1) * strand_bytes <= limit) break;
    }
  }

  int64_t tasks() const { return strands * splits; }
  int64_t strand_of(int64_t task) const { return task / splits; }
  Range items_of(int64_t task) const { return share(items, strands, strand_of(task)); }
  Range filters_of(int64_t task) const {
    const Range lines = share(ceil_div(filters, kLine), splits, task % splits);
    return {lines.begin * kLine, std::min(filters, lines.end * kLine)};
  }

  int64_t items = 0;
  int64_t filters = 0;
  int64_t strands = 1;
  int64_t splits = 1;
};

inline void add_floats(const float* part, int64_t count, float* total) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) total[i] += part[i];
}

}  // namespace ortrain::cpu
