// Devices of different models get their shares of the work by a timing, since descriptions do not compare well.
#pragma once

#include "runtime/backend.h"

namespace ortrain {

// Times a convolution on one device of each model, and puts the rates into the devices' descriptions. They are kept in
// the user's cache, so that the same command keeps making the same plan. Does nothing if all devices are of one model.
// All processes call this together. Gives a line for each model.
std::vector<std::string> measure_unequal_devices(Backend& backend);

}  // namespace ortrain
