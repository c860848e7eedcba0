#include "data/raster/raster.h"

#include <algorithm>
#include <numeric>

#include "runtime/error.h"

namespace ortrain::data {
namespace {

constexpr int64_t kPieceElements = int64_t{1} << 18;

struct Derivation {
  Raster source;
  Needs needs;
  Compute compute;

  // Halves `part` until it and what it needs are small.
  void read(const Region& part, const Region& region, float* elements) const {
    const Region box = needs(part);
    const auto longest = std::ranges::max_element(part, {}, &Range::size);
    if (std::max(element_count(box), element_count(part)) > kPieceElements && longest->size() > 1) {
      const Range range = *longest;
      const int64_t middle = range.begin + range.size() / 2;
      Region half = part;
      for (Range side : {Range{range.begin, middle}, Range{middle, range.end}}) {
        half[longest - part.begin()] = side;
        read(half, region, elements);
      }
      return;
    }
    const Tensor from = source.read(box);
    if (is_contiguous(part, region))
      return compute(part, box, from.floats().data(), elements + offset_of(part, region));
    std::vector<float> to(element_count(part));
    compute(part, box, from.floats().data(), to.data());
    copy_box(part, to.data(), part, elements, region, sizeof(float));
  }
};

// For each index of each axis, how far it moves in a source; -1 where the result is zero.
using Offsets = std::vector<std::vector<int64_t>>;

float* gather(const Offsets& offsets, size_t axis, const float* from, float* to) {
  const bool last = axis + 1 == offsets.size();
  for (int64_t offset : offsets[axis]) {
    const float* start = from != nullptr && offset >= 0 ? from + offset : nullptr;
    if (last) {
      *to++ = start != nullptr ? *start : 0;
    } else {
      to = gather(offsets, axis + 1, start, to);
    }
  }
  return to;
}

void gather(Offsets offsets, const float* from, float* to) {
  // Single channels would otherwise cost a call a pixel.
  while (offsets.size() > 1 && offsets.back() == std::vector<int64_t>{0}) offsets.pop_back();
  gather(offsets, 0, from, to);
}

// A view in which each axis picks indices of the same axis of the source, or -1 for zeros.
Raster picked(const Raster& source, Shape shape, const std::function<int64_t(size_t axis, int64_t index)>& pick) {
  const auto needs = [pick](const Region& region) {
    Region box(region.size());
    for (size_t axis = 0; axis < region.size(); ++axis) {
      for (int64_t index = region[axis].begin; index < region[axis].end; ++index) {
        const int64_t at = pick(axis, index);
        Range& range = box[axis];
        if (at < 0) continue;
        range = range.empty() ? Range{at, at + 1} : Range{std::min(range.begin, at), std::max(range.end, at + 1)};
      }
    }
    return box;
  };
  const auto compute = [pick](const Region& region, const Region& box, const float* from, float* to) {
    const Shape strides = packed_strides(shape_of(box));
    Offsets offsets(region.size());
    for (size_t axis = 0; axis < region.size(); ++axis) {
      for (int64_t index = region[axis].begin; index < region[axis].end; ++index) {
        const int64_t at = pick(axis, index);
        offsets[axis].push_back(at < 0 ? -1 : (at - box[axis].begin) * strides[axis]);
      }
    }
    gather(std::move(offsets), from, to);
  };
  return derived(source, std::move(shape), needs, compute);
}

}  // namespace

Raster::Raster(Shape shape, Reader reader)
    : shape_(std::move(shape)), reader_(std::make_shared<const Reader>(std::move(reader))) {}

Raster::Raster(Tensor tensor) : shape_(tensor.shape()) {
  if (tensor.dtype() != DType::f32) tensor = tensor.converted(DType::f32);
  reader_ = std::make_shared<const Reader>([held = std::move(tensor)](const Region& region, float* elements) {
    copy_box(region, held.data(), whole(held.shape()), elements, region, sizeof(float));
  });
}

Shape Raster::extent() const { return shape_.empty() ? shape_ : Shape(shape_.begin(), shape_.end() - 1); }

void Raster::read(const Region& region, float* elements) const {
  if (!reader_ || region.size() != shape_.size() || !contains(whole(shape_), region)) {
    bug("reading {} of a raster of shape {}", to_string(region), to_string(shape_));
  }
  if (!is_empty(region)) (*reader_)(region, elements);
}

Tensor Raster::read(const Region& region) const {
  Tensor result(shape_of(region));
  read(region, result.floats().data());
  return result;
}

Shape with_channels(Shape extent, int64_t channels) {
  extent.push_back(channels);
  return extent;
}

void for_each_piece(const Region& region, int64_t elements, const std::function<void(const Region&)>& visit) {
  if (is_empty(region)) return;
  size_t axis = 0;
  while (axis + 1 < region.size() && region[axis].size() == 1) ++axis;
  if (element_count(region) <= elements || axis + 1 >= region.size()) return visit(region);
  const int64_t step = std::max<int64_t>(1, elements / (element_count(region) / region[axis].size()));
  Region piece = region;
  for (int64_t begin = region[axis].begin; begin < region[axis].end; begin += step) {
    piece[axis] = {begin, std::min(begin + step, region[axis].end)};
    for_each_piece(piece, elements, visit);
  }
}

void for_each_run(const Region& region, const Shape& shape, const std::function<void(int64_t, int64_t)>& visit) {
  if (is_empty(region)) return;
  const Region all = whole(shape);
  size_t outer_axes = region.size();
  int64_t count = 1;
  while (outer_axes > 0) {
    count *= region[--outer_axes].size();
    if (region[outer_axes] != all[outer_axes]) break;
  }
  for (Region run = region;;) {
    visit(offset_of(run, all), count);
    size_t axis = outer_axes;
    for (; axis > 0 && ++run[axis - 1].begin == region[axis - 1].end; --axis) run[axis - 1] = region[axis - 1];
    if (axis == 0) return;
  }
}

Raster derived(const Raster& source, Shape shape, Needs needs, Compute compute) {
  return {std::move(shape), [derivation = Derivation{source, std::move(needs), std::move(compute)}](
                                const Region& region, float* to) { derivation.read(region, region, to); }};
}

int64_t fill_index(int64_t index, int64_t size, Fill fill) {
  if (index >= 0 && index < size) return index;
  if (fill == Fill::constant) return -1;
  if (fill == Fill::nearest || size == 1) return std::clamp<int64_t>(index, 0, size - 1);
  const int64_t period = fill == Fill::wrap ? size : 2 * size - 2;
  const int64_t phase = index - floor_div(index, period) * period;
  return phase < size ? phase : period - phase;
}

Raster constant(Shape shape, float value) {
  return {std::move(shape),
          [value](const Region& region, float* to) { std::fill_n(to, element_count(region), value); }};
}

Raster window(const Raster& source, const Region& box, Fill fill) {
  const Region all = whole(source.shape());
  check(box.size() <= all.size(), "a window of {} axes on a raster of {}", box.size(), all.size());
  Region full = all;
  std::ranges::copy(box, full.begin());
  if (full == all) return source;
  const Raster filled = picked(source, shape_of(full), [=](size_t axis, int64_t index) {
    return fill_index(full[axis].begin + index, all[axis].end, fill);
  });
  return {shape_of(full), [=](const Region& region, float* to) {
            Region moved = region;
            for (size_t axis = 0; axis < moved.size(); ++axis) {
              moved[axis] = {region[axis].begin + full[axis].begin, region[axis].end + full[axis].begin};
            }
            contains(all, moved) ? source.read(moved, to) : filled.read(region, to);
          }};
}

Raster padded(const Raster& source, const Shape& extent, Fill fill) { return window(source, whole(extent), fill); }

Raster flipped(const Raster& source, int axis) {
  const int64_t last = source.shape().at(axis) - 1;
  return picked(source, source.shape(),
                [=](size_t which, int64_t index) { return which == axis ? last - index : index; });
}

Raster transposed(const Raster& source, const std::vector<int>& permutation) {
  if (std::ranges::is_sorted(permutation)) return source;
  const auto needs = [permutation](const Region& region) {
    Region box(region.size());
    for (size_t axis = 0; axis < region.size(); ++axis) box[permutation[axis]] = region[axis];
    return box;
  };
  const auto compute = [permutation](const Region& region, const Region& box, const float* from, float* to) {
    const Shape strides = permuted(packed_strides(shape_of(box)), permutation);
    Offsets offsets(region.size());
    for (size_t axis = 0; axis < region.size(); ++axis) {
      for (int64_t index = 0; index < region[axis].size(); ++index) offsets[axis].push_back(index * strides[axis]);
    }
    gather(std::move(offsets), from, to);
  };
  return derived(source, permuted(source.shape(), permutation), needs, compute);
}

Raster stacked(std::vector<Raster> parts) {
  check(!parts.empty(), "stacking nothing");
  Shape shape = parts.front().shape();
  for (const Raster& part : parts) {
    if (part.shape() != shape)
      fail("samples of shape {} and {} cannot share a batch. Use --batch 1, --crop or --resize.", to_string(shape),
           to_string(part.shape()));
  }
  shape.insert(shape.begin(), static_cast<int64_t>(parts.size()));
  return {shape, [parts = std::move(parts)](const Region& region, float* to) {
            const Region inner(region.begin() + 1, region.end());
            for (int64_t index = region[0].begin; index < region[0].end; ++index, to += element_count(inner)) {
              parts[index].read(inner, to);
            }
          }};
}

Raster slice(const Raster& source, int64_t index) {
  return {Shape(source.shape().begin() + 1, source.shape().end()), [=](Region region, float* to) {
            region.insert(region.begin(), {index, index + 1});
            source.read(region, to);
          }};
}

Raster with_axis(const Raster& source, int axis) {
  Shape shape = source.shape();
  shape.insert(shape.begin() + axis, 1);
  return {shape, [=](Region region, float* to) {
            region.erase(region.begin() + axis);
            source.read(region, to);
          }};
}

Raster mapped(const Raster& source, int64_t channels, PixelMap map) {
  const int64_t source_channels = source.channels();
  const auto needs = [source_channels](Region region) {
    if (!region.empty()) region.back() = {0, source_channels};
    return region;
  };
  const auto compute = [=, map = std::move(map)](const Region& region, const Region& box, const float* from,
                                                 float* to) {
    const int64_t pixels = element_count(box) / source_channels;
    if (region.empty() || region.back().size() == channels) return map(from, to, pixels);
    std::vector<float> all(pixels * channels);
    map(from, all.data(), pixels);
    const Region wanted = {{0, pixels}, region.back()};
    copy_box(wanted, all.data(), whole({pixels, channels}), to, wanted, sizeof(float));
  };
  return derived(source, source.shape().empty() ? Shape{} : with_channels(source.extent(), channels), needs, compute);
}

}  // namespace ortrain::data
