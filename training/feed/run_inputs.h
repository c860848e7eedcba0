#pragma once

#include "data/raster/raster.h"

namespace ortrain {

// The inputs of a run, by name. Those that the graph lacks are not read.
struct RunInputs {
  std::map<std::string, data::Raster> rasters;
  NamedTensors tensors;
};

}  // namespace ortrain
