// Arrays of floats that are read by region, and lazy views of them.
#pragma once

#include <functional>
#include <memory>

#include "runtime/tensor.h"

namespace ortrain::data {

// An image is [spatial..., C] and a batch [N, spatial..., C], but any rank will do. Copies share their source, and
// several threads may read at once.
class Raster {
 public:
  using Reader = std::function<void(const Region& region, float* elements)>;

  Raster() = default;  // Absent.
  Raster(Shape shape, Reader reader);
  explicit Raster(Tensor tensor);

  explicit operator bool() const { return reader_ != nullptr; }
  const Shape& shape() const { return shape_; }
  // Of an image: its shape without the last axis, and that axis.
  Shape extent() const;
  int64_t channels() const { return shape_.empty() ? 1 : shape_.back(); }

  // Gives the packed elements of a region that lies inside the shape.
  void read(const Region& region, float* elements) const;
  Tensor read(const Region& region) const;
  Tensor read() const { return read(whole(shape_)); }

 private:
  Shape shape_;
  std::shared_ptr<const Reader> reader_;
};

Shape with_channels(Shape extent, int64_t channels);

// Cuts a region into boxes of at most `elements`, in row-major order. The last axis is never cut.
void for_each_piece(const Region& region, int64_t elements, const std::function<void(const Region&)>& visit);

// Calls `visit` for each unbroken run of `region` in a packed tensor of `shape`, in order, with its place in elements.
void for_each_run(const Region& region, const Shape& shape,
                  const std::function<void(int64_t offset, int64_t count)>& visit);

// A view whose `region` is computed from the box `needs(region)` of its source. Large regions are worked in pieces, so
// a chain of views takes a few MiB whatever is asked of it.
using Needs = std::function<Region(const Region& region)>;
using Compute = std::function<void(const Region& region, const Region& box, const float* from, float* to)>;
Raster derived(const Raster& source, Shape shape, Needs needs, Compute compute);

// What lies beyond the edges of a b c d: reflect c b|a b c d, nearest a a|a b c d, wrap c d|a b c d, constant zeros.
enum class Fill { reflect, nearest, wrap, constant };

// The index that stands in for `index` on an axis of `size`, or -1 for a constant.
int64_t fill_index(int64_t index, int64_t size, Fill fill);

Raster constant(Shape shape, float value);
// Crops and pads at once: `box` covers the leading axes and may reach past any edge.
Raster window(const Raster& source, const Region& box, Fill fill = Fill::reflect);
// Pads the leading axes at their far ends (the bottom and the right) to `extent`.
Raster padded(const Raster& source, const Shape& extent, Fill fill = Fill::reflect);
Raster flipped(const Raster& source, int axis);
// Axis i of the result is axis `permutation[i]` of the source. An empty permutation changes nothing.
Raster transposed(const Raster& source, const std::vector<int>& permutation);
// Joins rasters of one shape along a new first axis, and takes one out again.
Raster stacked(std::vector<Raster> parts);
Raster slice(const Raster& source, int64_t index);
// Adds an axis of size 1 before `axis`.
Raster with_axis(const Raster& source, int axis);

// Turns each pixel's channels into `channels` others. A scalar counts as one pixel.
using PixelMap = std::function<void(const float* from, float* to, int64_t pixels)>;
Raster mapped(const Raster& source, int64_t channels, PixelMap map);

// Linear interpolation averages over the source when it shrinks, so that fine detail does not alias.
enum class Interpolation { nearest, linear };
Raster resized(const Raster& image, const Shape& extent, Interpolation interpolation);

}  // namespace ortrain::data
