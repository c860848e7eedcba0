// Undoes what exporters do to a model on the assumption that it will never be trained.
#pragma once

#include "models/repair/roles.h"

namespace ortrain {

// Exporters merge equal tensors, and those of a fresh model are mostly ones and zeros. Gives each layer its own again,
// leaves weights that layers really share, and gives the number of tensors made.
int64_t untie_tensors(OnnxGraph& graph, const Roles& roles);

// Gives the number of layers that got a bias of zeros.
int64_t restore_biases(OnnxGraph& graph, const Roles& roles);
// Convolutions with no bias and no normalisation after them.
int64_t count_missing_biases(const OnnxGraph& graph);

// After each block: where the resolution changes, and ahead of the last convolution. Gives the number of layers added.
int64_t insert_dropout(OnnxModel& model, const Roles& roles, float rate);

void set_batch_norm_momentum(OnnxGraph& graph, float momentum);

// Makes Dropout and BatchNormalization nodes behave as for inference in other runtimes. We go by the Mode instead.
void set_for_inference(OnnxGraph& graph);

// He initialisation for weights, ones for scales and zeros for biases. Frozen tensors are left alone.
void reinitialize(OnnxGraph& graph, const Roles& roles, uint64_t seed);

}  // namespace ortrain
