// From the words of a call to an exit status.
#pragma once

#include "cli/console.h"

namespace ortrain {

// 0: done. 1: the input, the options or the machine are at fault. 2: a wrong call. 128 + n: stopped by signal n.
int run_command_line(const std::vector<std::string>& words, Streams streams);

}  // namespace ortrain
