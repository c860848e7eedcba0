// The trials of a new GPU run every kernel again, so only the tests that are about them have them.
#pragma once

#include <cstdlib>

#include "runtime/error.h"
#include "tests/support/support.h"

namespace ortrain::testing {

inline const int kTrialsAreOff = setenv("ORTRAIN_GPU_TRIALS", "0", 1);

// Turns them on, with an empty cache.
class ScopedTrials {
 public:
  ScopedTrials() {
    setenv("ORTRAIN_CACHE", cache_.path().c_str(), 1);
    unsetenv("ORTRAIN_GPU_TRIALS");
  }
  ~ScopedTrials() {
    unsetenv("ORTRAIN_CACHE");
    setenv("ORTRAIN_GPU_TRIALS", "0", 1);
  }
  ScopedTrials(const ScopedTrials&) = delete;
  ScopedTrials& operator=(const ScopedTrials&) = delete;

 private:
  ScratchFolder cache_;
};

}  // namespace ortrain::testing
