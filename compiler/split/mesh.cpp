#include "compiler/split/mesh.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ortrain {
namespace {

// Where an edge on an axis of `from` lies on one of `to`.
int64_t carried_over(int64_t edge, int64_t from, int64_t to) {
  if (edge == 0 || from == to) return edge;
  if (edge == from) return to;
  const double ratio = static_cast<double>(to) / static_cast<double>(from);
  // Unpadded windows leave an axis a little short of a power of two's ratio, and evenly so at both ends. By that ratio
  // equal cells stay equal, and lie over what they read.
  constexpr double kMostCropped = 512;
  const double scale = std::exp2(std::round(std::log2(ratio)));
  const double cropped = static_cast<double>(from) - static_cast<double>(to) / scale;
  const bool is_cropped =
      from % to != 0 && to % from != 0 && std::fabs(cropped) <= std::min(static_cast<double>(from) / 8, kMostCropped);
  const auto at = static_cast<double>(edge);
  return std::clamp<int64_t>(std::llround(is_cropped ? (at - cropped / 2) * scale : at * ratio), 0, to);
}

}  // namespace

int64_t cell_count(const Counts& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{1}, std::multiplies());
}

Cell cell_at(const Counts& counts, int64_t number) {
  Cell cell{};
  for (int direction = kDirectionCount - 1; direction >= 0; --direction) {
    cell[direction] = number % counts[direction];
    number /= counts[direction];
  }
  return cell;
}

Counts Mesh::counts() const {
  Counts result{};
  std::ranges::transform(edges, result.begin(), [](const Edges& along) { return std::ssize(along) - 1; });
  return result;
}

Range cut(const Edges& edges, int64_t position, int64_t extent) {
  if (edges.size() == 2 || extent == 0) return {0, extent};
  return {carried_over(edges[position], edges.back(), extent), carried_over(edges[position + 1], edges.back(), extent)};
}

Region cut(const Mesh& mesh, const Cell& cell, const NodeSpace& space) {
  Region part = whole(space.domain.extents);
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    const int axis = space.axes[direction];
    if (axis != kNoAxis) part[axis] = cut(mesh.edges[direction], cell[direction], part[axis].end);
  }
  return part;
}

}  // namespace ortrain
