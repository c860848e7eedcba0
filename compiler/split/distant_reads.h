// Finds what keeps tiles from being small, to tell the user.
#pragma once

#include <optional>
#include <string>

#include "compiler/split/axes.h"

namespace ortrain {

// The first layer that makes a pixel from others far across the image, such as circular padding or a mirror.
std::optional<std::string> layer_with_distant_reads(const Graph& graph, const GraphAxes& axes);

}  // namespace ortrain
