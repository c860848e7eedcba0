// What this process may use of the machine.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace ortrain {

struct Host {
  std::string model;
  int cores = 1;
  int64_t memory_bytes = 0;
};

// Within the affinity mask and the limits of the control groups. /proc and /sys are looked for below `root`.
Host inspect_host(const std::filesystem::path& root = "/");

}  // namespace ortrain
