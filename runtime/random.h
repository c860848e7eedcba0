// Counter-based random numbers: a draw depends on its key and counter alone, never on which device makes it or when.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ORTRAIN_HOST_DEVICE __host__ __device__
#else
#define ORTRAIN_HOST_DEVICE
#endif

namespace ortrain {

// SplitMix64's step and finaliser.
ORTRAIN_HOST_DEVICE constexpr uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// A key for a stream of its own below `key`, such as a step's below the seed.
ORTRAIN_HOST_DEVICE constexpr uint64_t subkey(uint64_t key, uint64_t which) { return mix(mix(key) + which); }

// In [0, 1).
ORTRAIN_HOST_DEVICE constexpr float uniform(uint64_t key, uint64_t counter) {
  return static_cast<float>(mix(key + counter * 0x9e3779b97f4a7c15ULL) >> 40) * 0x1p-24F;
}

}  // namespace ortrain
