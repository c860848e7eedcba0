// Checks a GPU's kernels the first time that its kind, driver and libraries meet them at a shape.
#pragma once

#include "compiler/search/plan.h"

namespace ortrain {

// As make_plan(). On GPUs that are there, each kernel of a plan that fits is also tried at its real size, unless the
// user's cache has a verdict: the library's engines against their definition, and whole kernels against those of
// `reference`, a CPU. A wrong engine is barred, and the graph planned again. A wrong kernel of ours is an Error.
// Trials need the GPU's free memory, so they are best made before a session takes it. ORTRAIN_GPU_TRIALS=0 skips them.
Plan make_tried_plan(const Graph& graph, Backend& backend, const PlanOptions& options, Backend& reference);

}  // namespace ortrain
