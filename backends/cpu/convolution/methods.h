// The ways to convolve.
#pragma once

#include "backends/cpu/convolution/problem.h"

namespace ortrain::cpu {

// Any convolution.
KernelPtr make_library_convolution(const KernelRequest& request, const Device& device);
KernelPtr make_library_weight_gradient(const KernelRequest& request, const Device& device);

}  // namespace ortrain::cpu
