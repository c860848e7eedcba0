// Which kernel runs which op.
#pragma once

#include "backends/cpu/kernel.h"

namespace ortrain::cpu {

KernelPtr make_kernel(const KernelRequest& request, const Device& device);
bool reads_bands(const Op& op, int input);

KernelPtr make_convolution(const KernelRequest& request, const Device& device);
KernelPtr make_weight_gradient(const KernelRequest& request, const Device& device);
KernelPtr make_matmul(const KernelRequest& request, const Device& device);
KernelPtr make_elementwise(const KernelRequest& request, const Device& device);
KernelPtr make_reduce(const KernelRequest& request, const Device& device);
KernelPtr make_resample(const KernelRequest& request, const Device& device);
KernelPtr make_max_pool(const KernelRequest& request, const Device& device);
KernelPtr make_max_pool_gradient(const KernelRequest& request, const Device& device);
KernelPtr make_moments(const KernelRequest& request, const Device& device);
KernelPtr make_normalize(const KernelRequest& request, const Device& device);
KernelPtr make_normalize_sums(const KernelRequest& request, const Device& device);
KernelPtr make_normalize_gradient(const KernelRequest& request, const Device& device);
KernelPtr make_dropout(const KernelRequest& request, const Device& device);
KernelPtr make_update(const KernelRequest& request, const Device& device);
KernelPtr make_transpose(const KernelRequest& request, const Device& device);
KernelPtr make_concat(const KernelRequest& request, const Device& device);
KernelPtr make_split(const KernelRequest& request, const Device& device);
KernelPtr make_copy_box(const KernelRequest& request, const Device& device);

}  // namespace ortrain::cpu
