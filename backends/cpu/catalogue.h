// Which kernel runs which op.
#pragma once

#include "backends/cpu/kernel.h"

namespace ortrain::cpu {

KernelPtr make_kernel(const KernelRequest& request, const Device& device);
// See Backend.
bool reads_bands(const Op& op, int input);
std::optional<int64_t> overhead_bytes(const Op& op, const Signature& signature);

}  // namespace ortrain::cpu
