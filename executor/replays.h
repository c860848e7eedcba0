// Captures a device's stretches of launches, and makes sure that replaying them computes what launching them does.
#pragma once

#include "executor/lanes.h"

namespace ortrain {

using Recordings = std::vector<std::unique_ptr<Recording>>;  // By dispatch; null where it is issued call by call.

// False if ORTRAIN_GPU_TRIALS is 0.
bool makes_trials();

// The program must have run, and no run may be in flight. The first time that such a device meets these stretches, they
// are run both ways on the same memory, and the verdict is cached. If they differ, nothing is recorded, with a warning.
void record_stretches(const Backend& backend, Arenas& arenas, const Lanes& lanes, const Itinerary& itinerary,
                      int device, Recordings& recordings);

}  // namespace ortrain
