// The draws for one sample.
#pragma once

#include "runtime/random.h"

namespace ortrain::data {

// Each choice has a number of its own, so that turning one on leaves the others as they were. Stored runs rely on them.
enum Choice : uint64_t {
  kTurn,
  kAngle,
  kShear,
  kZoom,
  kShiftDown,
  kShiftRight,
  kBrightness,
  kContrast,
  kNoise,
  kTiltDown,
  kTiltRight,
  kElastic,
  kGamma,
  kBlur,
  kHue,
  kSteering,
  kFlip = 16,  // And one more for each axis.
  kCrop = 32
};

struct Dice {
  uint64_t key;

  bool coin(uint64_t choice) const { return uniform(key, choice) < 0.5F; }
  int64_t below(int64_t count, uint64_t choice) const { return static_cast<int64_t>(subkey(key, choice) % count); }
  double either_way(float most, uint64_t choice) const { return (2.0 * uniform(key, choice) - 1) * most; }
};

}  // namespace ortrain::data
