// Emits one node, whole, on all of its devices.
#pragma once

#include "compiler/lower/context.h"

namespace ortrain {

void lower_node(const LoweringContext& context, int node);

// Hands the devices' results for one of a node's outputs to the storage, which combines those that are partial.
void publish(const LoweringContext& context, int node, int output, const std::map<int, Fragment>& by_device);

// Launches a node's kernel for a part of its domain.
void launch_part(ProgramBuilder& builder, int device, const NodeSpace& space, const Region& part,
                 const std::vector<Fragment>& inputs, const std::vector<Fragment>& outputs,
                 std::vector<bool> unchanging = {}, const BandsByInput& bands = {});

}  // namespace ortrain
