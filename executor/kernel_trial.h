// Runs one kernel of a GPU at its real size, and compares samples of its results with the CPU's.
#pragma once

#include "runtime/plugin.h"

namespace ortrain {

// A kernel is untried if the GPU has no room for its operands, or if no small part of it can be computed alone.
enum class Verdict { sound, wrong, untried };

// The inputs repeat along every axis, so the host holds none of them, and a sum over the whole of them is a multiple of
// a few small parts' sums. It finds gross faults, as of an index, a grid or a race, and no matter of rounding.
Verdict try_kernel(const GpuKernel& kernel, Backend& gpus, int device, Backend& reference, uint64_t seed);

}  // namespace ortrain
