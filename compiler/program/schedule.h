// Joins the streams of a program with events.
#pragma once

#include "compiler/program/program.h"

namespace ortrain {

// Makes each instruction wait for those on other streams that touched its bytes before it, where one of the two writes.
// That covers data and the reuse of memory alike. Runs overlap in the same way, so no barrier stands between them.
void schedule(Program& program);

}  // namespace ortrain
