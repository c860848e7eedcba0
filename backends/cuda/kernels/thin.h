// The convolutions that our own kernels run, in place of cuDNN's. The choice looks only at the unsplit op.
#pragma once

#include "backends/cuda/kernel.h"
#include "ops/convolution.h"

namespace ortrain::cuda {

bool is_thin(const Convolution& op, const Signature& signature);
bool is_thin(const ConvolutionWeightGradient& op, const Signature& signature);

// Nothing unless the op is thin.
std::optional<Recipe> thin_recipe(const Convolution& op, const KernelRequest& request);
std::optional<Recipe> thin_recipe(const ConvolutionWeightGradient& op, const KernelRequest& request);

}  // namespace ortrain::cuda
