// What the machines can take of the values that do not fit their devices.
#pragma once

#include <filesystem>

#include "compiler/split/plan_options.h"
#include "runtime/backend.h"

namespace ortrain {

// The given folder, or else $TMPDIR, or else /var/tmp.
std::filesystem::path spill_folder(const std::filesystem::path& given);

// Where the options leave them open, puts in half the memory and the free disk of the machine that has the least.
// All processes call this together, and so make the same plans.
PlanOptions with_machine_limits(PlanOptions options, const std::filesystem::path& spill_directory, Backend& backend);

}  // namespace ortrain
