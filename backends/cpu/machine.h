// What this process may use of the machine.
#pragma once

#include <filesystem>
#include <string>

#include "runtime/backend.h"

namespace ortrain::cpu {

struct Machine {
  std::string model;
  int cores = 1;
  int64_t memory_bytes = 0;
};

// Within the affinity mask and the limits of the control groups. /proc and /sys are looked for below `root`.
Machine inspect_machine(const std::filesystem::path& root = "/");

// Zeroed pages that cost nothing until they are touched.
Memory map_memory(int64_t bytes);

}  // namespace ortrain::cpu
