// Options in a TOML file.
#pragma once

#include "tools/options.h"

namespace ortrain {

// Keys are the options' names, with - or _. The file may be UTF-8, UTF-16 or Windows-1252, with any line ends.
Arguments read_option_file(const std::filesystem::path& path, const Options& options);

// Every option that was given or has a default, with absolute paths. `facts` go in the table [run], which reading
// skips.
std::string format_option_file(const Options& options, const Arguments& arguments,
                               const std::vector<std::pair<std::string, std::string>>& facts);

}  // namespace ortrain
