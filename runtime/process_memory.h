// How much memory this process holds.
#pragma once

#include <cstdint>

namespace ortrain {

// After giving back to the system what the allocator holds unused.
int64_t resident_bytes();
int64_t peak_resident_bytes();

}  // namespace ortrain
