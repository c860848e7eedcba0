// Compiles a pass on one device into a body for each class of its tiles.
#pragma once

#include "compiler/lower/builder.h"
#include "compiler/program/loop.h"
#include "compiler/split/tiles.h"

namespace ortrain {

// What a pass on one device has to do with the rest of the program.
struct Surroundings {
  std::vector<LoopOperand> operands;
  std::map<ValueId, int> read;     // The operands that hold values from earlier passes.
  std::map<ValueId, int> written;  // Those that take stored values, and those that carry sums from tile to tile.
  std::multimap<ValueId, std::string> delivered;  // Outputs that go straight to the feed.
};

// The edges of the blocks of spilled results are set here, to those of the tiles.
Tiles lower_tiles(const Tiling& tiling, const Counts& tile_shape, const Surroundings& surroundings,
                  const ProgramBuilder& outer, int device, int64_t workspace_limit);

}  // namespace ortrain
