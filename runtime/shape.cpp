#include "runtime/shape.h"

#include <algorithm>
#include <cstring>

#include "runtime/error.h"

namespace ortrain {

int64_t element_count(const Shape& shape) {
  constexpr int64_t kMostElements = int64_t{1} << 56;
  int64_t count = 1;
  for (int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(count, extent, &count) || count > kMostElements) {
      fail("a tensor of shape {} is impossible or too large: sizes must not be negative, nor multiply to over 2^56",
           to_string(shape));
    }
  }
  return count;
}

Shape packed_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

std::string to_string(const Shape& shape) {
  std::string result;
  for (int64_t extent : shape) result += text("{}{}", result.empty() ? "" : "x", extent);
  return shape.empty() ? "scalar" : result;
}

Range intersect(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

Region whole(const Shape& shape) {
  Region region(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) region[axis] = {0, shape[axis]};
  return region;
}

Shape shape_of(const Region& region) {
  Shape shape(region.size());
  std::ranges::transform(region, shape.begin(), &Range::size);
  return shape;
}

Shape origin_of(const Region& region) {
  Shape origin(region.size());
  std::ranges::transform(region, origin.begin(), &Range::begin);
  return origin;
}

int64_t element_count(const Region& region) {
  int64_t count = 1;
  for (Range range : region) count *= range.size();
  return count;
}

bool is_empty(const Region& region) { return std::ranges::any_of(region, &Range::empty); }

bool contains(const Region& outer, const Region& inner) {
  for (size_t axis = 0; axis < inner.size(); ++axis) {
    if (inner[axis].begin < outer[axis].begin || inner[axis].end > outer[axis].end) return is_empty(inner);
  }
  return true;
}

Region intersect(const Region& a, const Region& b) {
  Region result(a.size());
  for (size_t axis = 0; axis < a.size(); ++axis) result[axis] = intersect(a[axis], b[axis]);
  return result;
}

Region bounding_box(const Region& a, const Region& b) {
  if (is_empty(a)) return b;
  if (is_empty(b)) return a;
  Region result(a.size());
  for (size_t axis = 0; axis < a.size(); ++axis) {
    result[axis] = {std::min(a[axis].begin, b[axis].begin), std::max(a[axis].end, b[axis].end)};
  }
  return result;
}

std::vector<Region> subtract(const Region& from, const Region& hole) {
  const Region common = intersect(from, hole);
  if (is_empty(common)) return {from};
  std::vector<Region> boxes;
  Region rest = from;
  for (size_t axis = 0; axis < from.size(); ++axis) {
    for (Range side : {Range{from[axis].begin, common[axis].begin}, Range{common[axis].end, from[axis].end}}) {
      rest[axis] = side;
      if (!side.empty()) boxes.push_back(rest);
    }
    rest[axis] = common[axis];
  }
  return boxes;
}

std::string to_string(const Region& region) {
  std::string result;
  for (Range range : region) result += text("{}{}:{}", result.empty() ? "" : ", ", range.begin, range.end);
  return "[" + result + "]";
}

bool is_contiguous(const Region& inner, const Region& outer) {
  size_t axis = 0;
  while (axis < inner.size() && inner[axis].size() == 1) ++axis;
  for (++axis; axis < inner.size(); ++axis) {
    if (inner[axis] != outer[axis]) return false;
  }
  return true;
}

int64_t offset_of(const Region& inner, const Region& outer) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < inner.size(); ++axis) {
    offset = offset * outer[axis].size() + inner[axis].begin - outer[axis].begin;
  }
  return offset;
}

void copy_box(const Region& box, const void* source, const Region& source_region, void* target,
              const Region& target_region, int64_t element_bytes) {
  if (is_empty(box)) return;
  // Inner axes that are whole on both sides, and the one before them, make one run.
  size_t outer_axes = box.size();
  int64_t run_bytes = element_bytes;
  while (outer_axes > 0) {
    const size_t axis = --outer_axes;
    run_bytes *= box[axis].size();
    if (box[axis] != source_region[axis] || box[axis] != target_region[axis]) break;
  }
  // The runs along the next axis are a fixed step apart.
  const size_t stepped = outer_axes > 0 ? --outer_axes : box.size();
  const int64_t count = stepped < box.size() ? box[stepped].size() : 1;
  const auto step_in = [&](const Region& region) {
    int64_t bytes = element_bytes;
    for (size_t axis = stepped + 1; axis < region.size(); ++axis) bytes *= region[axis].size();
    return bytes;
  };
  const int64_t source_step = step_in(source_region);
  const int64_t target_step = step_in(target_region);
  for (Region run = box;;) {
    const char* from = static_cast<const char*>(source) + offset_of(run, source_region) * element_bytes;
    char* to = static_cast<char*>(target) + offset_of(run, target_region) * element_bytes;
    for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * target_step, from + i * source_step, run_bytes);
    size_t axis = outer_axes;
    for (; axis > 0 && ++run[axis - 1].begin == box[axis - 1].end; --axis) run[axis - 1] = box[axis - 1];
    if (axis == 0) return;
  }
}

}  // namespace ortrain
