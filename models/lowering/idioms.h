// Exporters spell one layer as many operators. This finds the layers again, before their gradients are taken.
#pragma once

#include "models/lowering/lowering.h"

namespace ortrain {

// Linear layers get their biases, normalisations their scales, and chains of formulas the curve that they amount to.
// Two products around a softmax become Attention, slices that cover the channels a Split, global pools Moments, and
// gates on channels a Normalize.
void recognize_idioms(BoundModel& model, const std::map<ValueId, HeadRecord>& heads);

}  // namespace ortrain
