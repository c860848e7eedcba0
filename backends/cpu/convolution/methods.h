// The ways to convolve.
#pragma once

#include "backends/cpu/convolution/problem.h"

namespace ortrain::cpu {

// Ungrouped, with a stride of 1, and 3x3 along the last two axes.
KernelPtr make_winograd_convolution(const KernelRequest& request, const Device& device);
KernelPtr make_winograd_weight_gradient(const KernelRequest& request, const Device& device);

// Ungrouped.
KernelPtr make_patch_convolution(const KernelRequest& request, const Device& device);
KernelPtr make_patch_weight_gradient(const KernelRequest& request, const Device& device);

// One filter for each channel. An input gradient must have a stride of 1.
KernelPtr make_depthwise_convolution(const KernelRequest& request, const Device& device);
KernelPtr make_depthwise_weight_gradient(const KernelRequest& request, const Device& device);

// Any convolution.
KernelPtr make_library_convolution(const KernelRequest& request, const Device& device);
KernelPtr make_library_weight_gradient(const KernelRequest& request, const Device& device);

}  // namespace ortrain::cpu
