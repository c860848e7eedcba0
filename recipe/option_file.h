// Options in a TOML file.
#pragma once

#include "recipe/recipe.h"

namespace ortrain {

using Remarks = std::map<std::string, std::string>;

// Keys are the options' names, with - or _.
Settings read_option_file(const std::filesystem::path& path, Command command);

// In the order of the table. An option's reason, which is one line, stands above it as a comment.
std::string format_options(Command command, const Settings& settings, const Remarks& reasons = {});
// The table [run], which may follow them and which reading skips.
std::string format_facts(const Remarks& facts);

}  // namespace ortrain
