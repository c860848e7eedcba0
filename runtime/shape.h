// Shapes of packed row-major tensors, and boxes within them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ortrain {

using Shape = std::vector<int64_t>;

// Kernels keep per-axis data in arrays of this length.
inline constexpr int kMaxRank = 8;

// Throws an Error if the count would pass 2^56, so that sizes in bytes cannot overflow.
int64_t element_count(const Shape& shape);
Shape packed_strides(const Shape& shape);
std::string to_string(const Shape& shape);  // "4x256x256x32", or "scalar"

// For a positive divisor and a dividend of either sign.
constexpr int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return -floor_div(-a, b); }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

// The indices from `begin` up to but not including `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end > begin ? end - begin : 0; }
  bool empty() const { return end <= begin; }
  bool operator==(const Range&) const = default;
};

Range intersect(Range a, Range b);

// A box in a tensor: one range an axis. A scalar's region has no axes and is not empty.
using Region = std::vector<Range>;

Region whole(const Shape& shape);
Shape shape_of(const Region& region);
Shape origin_of(const Region& region);
int64_t element_count(const Region& region);
bool is_empty(const Region& region);
bool contains(const Region& outer, const Region& inner);
Region intersect(const Region& a, const Region& b);
Region bounding_box(const Region& a, const Region& b);
// Disjoint boxes that together hold what is in `from` but not in `hole`.
std::vector<Region> subtract(const Region& from, const Region& hole);
std::string to_string(const Region& region);  // "[0:4, 16:32]"

// Of a packed tensor that holds `outer`: whether `inner` is one unbroken run, and the element at which it starts.
bool is_contiguous(const Region& inner, const Region& outer);
int64_t offset_of(const Region& inner, const Region& outer);

// Copies `box` between two packed tensors in host memory that hold the given regions of one whole.
void copy_box(const Region& box, const void* source, const Region& source_region, void* target,
              const Region& target_region, int64_t element_bytes);

}  // namespace ortrain
