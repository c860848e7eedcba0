// Logical devices that share out the host's cores and memory.
#pragma once

#include "runtime/backend.h"

namespace ortrain {

// Names are "cpu" or "cpu:N" for any N, and may repeat: each entry is a device of its own.
std::unique_ptr<Backend> make_cpu_backend(const std::vector<std::string>& device_names, const BackendOptions& options);

}  // namespace ortrain
