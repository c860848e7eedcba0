// The commands' names, and what their help says beside the options.
#pragma once

#include <span>

#include "recipe/options.h"

namespace ortrain {

struct CommandHelp {
  Command command;
  const char* name;  // "train", or "new unet".
  const char* summary;
  const char* examples;
};

std::span<const CommandHelp> all_commands();

}  // namespace ortrain
