// Gives every buffer an offset in its arena.
#pragma once

#include "compiler/program/program.h"

namespace ortrain {

// Lets kernels write over inputs that nothing reads afterwards, and compute new values of variables where they live.
// Also brings small transfers together: see consolidate.h.
void share_buffers(Program& program);

// Buffers that are alive together get different bytes. Variables come first, in their order, so programs that have the
// same variables agree on where they are.
void assign_memory(Program& program);

}  // namespace ortrain
