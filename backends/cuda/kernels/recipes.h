// How each op runs on a GPU. The request's op is the one that is passed.
#pragma once

#include "backends/cuda/engine_choice.h"
#include "backends/cuda/kernel.h"
#include "ops/convolution.h"
#include "ops/dropout.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/max_pool.h"
#include "ops/movement.h"
#include "ops/normalize.h"
#include "ops/reduce.h"
#include "ops/resample.h"
#include "ops/update.h"

namespace ortrain::cuda {

// convolution.cpp
Recipe recipe_for(const Convolution& op, const KernelRequest& request, EngineChooser& engines);
Recipe recipe_for(const ConvolutionWeightGradient& op, const KernelRequest& request, EngineChooser& engines);

// channels.cpp
Recipe recipe_for(const Moments& op, const KernelRequest& request);
Recipe recipe_for(const Normalize& op, const KernelRequest& request);
Recipe recipe_for(const NormalizeSums& op, const KernelRequest& request);
Recipe recipe_for(const NormalizeGradient& op, const KernelRequest& request);
Recipe recipe_for(const MaxPool& op, const KernelRequest& request);
Recipe recipe_for(const MaxPoolGradient& op, const KernelRequest& request);

// arithmetic.cpp
Recipe recipe_for(const Elementwise& op, const KernelRequest& request);
Recipe recipe_for(const Reduce& op, const KernelRequest& request);
Recipe recipe_for(const Dropout& op, const KernelRequest& request);
Recipe recipe_for(const Update& op, const KernelRequest& request);
Recipe recipe_for(const MatMul& op, const KernelRequest& request, Precision precision);

// movement.cpp
Recipe recipe_for(const Transpose& op, const KernelRequest& request);
Recipe recipe_for(const Concat& op, const KernelRequest& request);
Recipe recipe_for(const Split& op, const KernelRequest& request);
Recipe recipe_for(const CopyBox& op, const KernelRequest& request);
Recipe recipe_for(const Resample& op, const KernelRequest& request);

}  // namespace ortrain::cuda
