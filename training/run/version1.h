// The migration of runs whose checkpoints have version 1.
#pragma once

#include "training/run/saved_run.h"

namespace ortrain {

// Those held only what may not change. The rest of the recipe comes from `options`, which is the run's options.toml.
SavedRun migrated_from_version1(Checkpoint checkpoint, Settings options);

}  // namespace ortrain
