#include "compiler/split/distant_reads.h"

#include <algorithm>

namespace ortrain {
namespace {

// Beyond windows, and beyond what U-Nets crop from their skip connections.
constexpr int64_t kLeastDistance = 256;

bool reads_afar(const Graph& graph, const GraphAxes& axes, int node, int input, int direction) {
  const ValueId value = graph.nodes[node].inputs[input];
  const int along = axes.values[value][direction];
  if (along == kNoAxis) return false;
  const int64_t length = graph.values[value].type.shape[along];
  const int64_t far = std::max(kLeastDistance, length / 8);
  if (length <= far) return false;
  if (axes.gathers(graph, node, input, direction)) return true;

  const NodeSpace& space = axes.nodes[node];
  const int axis = space.axes[direction];
  const int64_t extent = space.domain.extents[axis];
  // At either end of the axis, a window or a change of scale reads from the same end of its input.
  return std::ranges::any_of(std::array{int64_t{0}, extent - 1}, [&](int64_t position) {
    Region part = whole(space.domain.extents);
    part[axis] = {position, position + 1};
    const Range read = space.reads(input, part)[along];
    return !read.empty() && (position == 0 ? read.end : length - read.begin) > far + length / extent;
  });
}

}  // namespace

std::optional<std::string> layer_with_distant_reads(const Graph& graph, const GraphAxes& axes) {
  for (int node = 0; node < std::ssize(graph.nodes) && graph.nodes[node].phase == Phase::forward; ++node) {
    for (int input = 0; input < std::ssize(graph.nodes[node].inputs); ++input) {
      for (int direction = kRows; direction < kDirectionCount; ++direction) {
        if (reads_afar(graph, axes, node, input, direction)) return graph.nodes[node].layer;
      }
    }
  }
  return std::nullopt;
}

}  // namespace ortrain
