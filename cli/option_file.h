// Options in a TOML file.
#pragma once

#include "cli/options.h"

namespace ortrain {

struct RunStart;

// Keys are the options' names, with - or _. The file may be UTF-8, UTF-16 or Windows-1252, with any line ends.
Arguments read_option_file(const std::filesystem::path& path, const Options& options);

// Adds the stored options that `arguments` neither has nor overrules. It overrules the other ways to say the same
// thing, as --steps does `epochs`, and what it leaves without effect, as --optimizer sgd does `beta1`.
void add_stored(Arguments& arguments, Arguments stored, const Options& options);

// Every option that has an effect and was given or has a default, with absolute paths. `facts` go in the table [run],
// which reading skips.
std::string format_option_file(const Options& options, const Arguments& arguments,
                               const std::vector<std::pair<std::string, std::string>>& facts);

// A run's options.toml, whose facts are the version, the devices and the precision.
std::string option_file_of(const RunStart& start, const Options& options, const Arguments& arguments);

}  // namespace ortrain
