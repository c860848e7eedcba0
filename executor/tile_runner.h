// Runs a plan that goes tile by tile.
#pragma once

#include "executor/session.h"

namespace ortrain {

// Delivers the tiles of each sample in row-major order, and returns when all are done.
void run_in_tiles(const Tiling& tiling, Session& session, Backend& backend, const Feed& feed);

}  // namespace ortrain
