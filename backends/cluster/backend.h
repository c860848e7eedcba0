// The devices of all the processes of a job, as one back end.
#pragma once

#include "backends/cluster/launcher.h"

namespace ortrain {

// All processes call this together, each with the back end of its own devices. Every process then plans the same
// program for all devices, and runs its own part. CPU devices talk through the network, and GPUs through NCCL.
std::unique_ptr<Backend> make_cluster_backend(std::unique_ptr<Backend> own, std::unique_ptr<Network> network,
                                              const Neighbours& neighbours);

}  // namespace ortrain
