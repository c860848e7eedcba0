// Prints the arithmetic a second of multiply-adds in registers, on OpenMP's threads. bench.py compiles it for the
// machine.
#include <omp.h>

#include <algorithm>
#include <cstdio>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));

int main(int count, char** /*words*/) {
  constexpr int kChains = 12;  // Enough to hide the latency, and few enough for 16 registers.
  constexpr long kSteps = 20'000'000;
  double best = 0;
  float total = 0;
  for (int round = 0; round < 10; ++round) {
    const double began = omp_get_wtime();
#pragma omp parallel reduction(+ : total)
    {
      const Floats factor = Floats{} + 0.5F / static_cast<float>(count);
      Floats sums[kChains];
      for (int chain = 0; chain < kChains; ++chain) sums[chain] = factor * static_cast<float>(chain);
      for (long step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
        for (Floats& sum : sums) sum = sum * factor + factor;
      }
      for (const Floats& sum : sums) total += sum[0] + sum[kLanes - 1];
    }
    best = std::max(best, 2.0 * kLanes * kChains * kSteps * omp_get_max_threads() / (omp_get_wtime() - began));
  }
  std::printf("{\"flops_per_second\": %g, \"total\": %g}\n", best, total);
}
