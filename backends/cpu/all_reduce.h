// The all-reduce between devices that share one memory.
#pragma once

#include "runtime/backend.h"

namespace ortrain::cpu {

// Each member combines a slice of every tensor, in the members' order, and writes it to all of them.
void all_reduce(Backend& backend, const std::vector<CollectiveTensor>& tensors,
                const std::vector<CollectiveMember>& members);

}  // namespace ortrain::cpu
