// Arrays of numbers that are read by region, and lazy views of them.
#pragma once

#include <functional>
#include <memory>

#include "runtime/tensor.h"

namespace ortrain::data {

// How a raster's elements are stored. Views that only move elements keep them so; they become floats when read.
struct Coding {
  enum class Type { f32, u8, u16, i16 };
  Type type = Type::f32;
  float divisor = 1;  // Of the integer types: an element stands for itself over this.

  int bytes() const { return type == Type::f32 ? 4 : type == Type::u8 ? 1 : 2; }
  bool operator==(const Coding&) const = default;
};

// An image is [spatial..., C] and a batch [N, spatial..., C], but any rank will do. Copies share their source, and
// several threads may read at once. Making a view costs nothing: all work is done by reading.
class Raster {
 public:
  using Reader = std::function<void(const Region& region, float* elements)>;
  using StoredReader = std::function<void(const Region& region, void* elements)>;

  Raster() = default;  // Absent.
  Raster(Shape shape, Reader reader);
  Raster(Shape shape, Coding coding, StoredReader reader);
  explicit Raster(Tensor tensor);

  explicit operator bool() const { return reader_ != nullptr; }
  const Shape& shape() const { return shape_; }
  // Of an image: its shape without the last axis, and that axis.
  Shape extent() const;
  int64_t channels() const { return shape_.empty() ? 1 : shape_.back(); }
  Coding coding() const { return coding_; }

  // Gives the packed elements of a region that lies inside the shape.
  void read(const Region& region, float* elements) const;
  Tensor read(const Region& region) const;
  Tensor read() const { return read(whole(shape_)); }
  // The same in the type of coding(), not yet divided.
  void read_stored(const Region& region, void* elements) const;

 private:
  Shape shape_;
  Coding coding_;
  std::shared_ptr<const StoredReader> reader_;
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
// The same from the source's stored elements to those of `coding`. Four bytes past the end of `from` may be read.
using ComputeStored = std::function<void(const Region& region, const Region& box, const void* from, void* to)>;
Raster derived(const Raster& source, Shape shape, Coding coding, Needs needs, ComputeStored compute);

Raster constant(Shape shape, float value);
Raster divided(const Raster& source, float divisor);
// The first read takes all of a small source at once and lets go of it, so that a crop does not hold its image.
Raster held(const Raster& source);

// Changes whole pixels where they lie.
using PixelChange = std::function<void(float* values, int64_t pixels)>;
Raster changed(const Raster& source, const PixelChange& change);
// Turns each pixel's channels into `channels` others. A scalar counts as one pixel.
using PixelMap = std::function<void(const float* from, float* to, int64_t pixels)>;
Raster mapped(const Raster& source, int64_t channels, PixelMap map);
// Turns a single channel of bytes into `channels` bytes: the row of `table` that it numbers. The table has 256 rows.
Raster looked_up(const Raster& bytes, int64_t channels, std::vector<uint8_t> table);

// What lies beyond the edges of a b c d: reflect c b|a b c d, nearest a a|a b c d, wrap c d|a b c d, constant zeros.
enum class Fill { reflect, nearest, wrap, constant };

// The index that stands in for `index` on an axis of `size`, or -1 for a constant.
int64_t fill_index(int64_t index, int64_t size, Fill fill);

// A view in which each axis picks indices of the same axis of the source, or -1 for zeros.
Raster picked(const Raster& source, Shape shape, const std::function<int64_t(size_t axis, int64_t index)>& pick);
// Crops and pads at once: `box` covers the leading axes and may reach past any edge.
Raster window(const Raster& source, const Region& box, Fill fill = Fill::reflect);
// Pads the leading axes at their far ends (the bottom and the right) to `extent`.
Raster padded(const Raster& source, const Shape& extent, Fill fill = Fill::reflect);
// Axis i of the result is axis `permutation[i]` of the source, backwards if i is in `flips`. An empty permutation
// leaves the axes in their order.
Raster reoriented(const Raster& source, std::vector<int> permutation, const std::vector<int>& flips);
inline Raster flipped(const Raster& source, int axis) { return reoriented(source, {}, {axis}); }
inline Raster transposed(const Raster& source, const std::vector<int>& permutation) {
  return reoriented(source, permutation, {});
}
// Joins rasters of one shape along a new first axis.
Raster stacked(std::vector<Raster> parts);
// Takes one index of an axis, and drops the axis.
Raster slice(const Raster& source, int64_t index, int axis = 0);
// Adds an axis of size 1 before `axis`.
Raster with_axis(const Raster& source, int axis);
// The given channels, in that order; and the channels of several rasters of one extent.
Raster channels_of(const Raster& source, std::vector<int64_t> channels);
Raster joined_channels(std::vector<Raster> parts);

// Linear interpolation averages over the source when it shrinks, so that fine detail does not alias.
enum class Interpolation { nearest, linear };
Raster resized(const Raster& image, const Shape& extent, Interpolation interpolation);
// The nearest of `from` pixels to one of `to` that cover the same length.
inline int64_t nearest_index(int64_t index, int64_t from, int64_t to) {
  return static_cast<int64_t>((index + 0.5) * (static_cast<double>(from) / to));
}

}  // namespace ortrain::data
