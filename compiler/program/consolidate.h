// Brings a program's small transfers together. Each one costs the host several calls, and ends a stretch of launches
// that one call could replay. Both passes come before buffers get offsets.
#pragma once

#include "compiler/program/program.h"

namespace ortrain {

// Inputs that land in memory of their own are read at the start of a GPU's run, and scalar outputs leave at its end.
// Scalars travel on the compute stream, where they need no events.
void gather_inputs_and_outputs(Program& program);

// The small tensors of an all-reduce get one buffer, and travel as one. On a GPU, an all-reduce that nothing could
// overlap moves to the compute stream.
void consolidate_all_reduces(Program& program);

}  // namespace ortrain
