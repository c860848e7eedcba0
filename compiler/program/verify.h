// Proves a program safe before it runs.
#pragma once

#include "compiler/program/program.h"

namespace ortrain {

// Throws an InternalError that names the instructions at fault, unless:
// - every buffer lies within its arena and every span within its buffer, and kernels touch only their own device;
// - every event is recorded before it is waited for, so nothing can deadlock;
// - all devices meet their collectives in one order, and agree on what each carries;
// - every read sees what was last written to its own buffer, so no two buffers that are alive together overlap;
// - accesses to the same bytes, one of them a write, are ordered by streams and events, also from run to run;
// - no variable is written before the last input has been read;
// - all that holds of each loop's bodies too, and what verify_loop() says;
// - the variables of a colocation group are on the same devices.
void verify(const Program& program);

}  // namespace ortrain
