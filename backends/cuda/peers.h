// Direct copies between GPUs, which some mainboards and IOMMU settings advertise and then corrupt.
#pragma once

#include "backends/cuda/stream.h"

namespace ortrain::cuda {

// Enables peer access wherever it is offered, and tries a copy each way between each two GPUs. A pair that fails is
// set to copy through the host, with a warning; the result is whether none did. Throws an Error if that fails too.
// With ORTRAIN_GPU_PEERS=0 all copies go through the host, and the result is false.
bool connect_peers(const std::shared_ptr<Devices>& devices);

}  // namespace ortrain::cuda
