// The views of raster.h that move elements and leave their coding alone.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "data/raster/raster.h"
#include "runtime/error.h"

namespace ortrain::data {
namespace {

constexpr int64_t kZeros = -1;
constexpr size_t kLongRun = 16;

// Copies elements from anywhere in a box, given for each index of each axis how many bytes it moves there, or kZeros.
class Gather {
 public:
  using Offsets = std::vector<int64_t>;

  Gather(std::vector<Offsets> axes, int64_t element_bytes) : axes_(std::move(axes)), unit_(element_bytes) {
    // Inner axes that are taken as they lie make one larger element, such as a pixel.
    while (!axes_.empty() && is_in_order(axes_.back())) {
      unit_ *= std::ssize(axes_.back());
      axes_.pop_back();
    }
    if (axes_.empty()) axes_ = {{0}};
    while (axes_.size() > 1 && axes_.back().size() < kLongRun) join_last_axes();
    const Offsets& last = axes_.back();
    for (size_t i = 0; i < last.size(); ++i) {
      const bool goes_on = i > 0 && (last[i - 1] == kZeros ? last[i] == kZeros : last[i] == last[i - 1] + unit_);
      goes_on ? ++runs_.back().count : runs_.emplace_back(Run{last[i], 1}).count;
    }
    by_element_ = runs_.size() * kLongRun > last.size() && std::ranges::count(last, kZeros) == 0;
  }

  void operator()(const void* from, void* to) const { walk(0, static_cast<const char*>(from), static_cast<char*>(to)); }

 private:
  struct Run {
    int64_t offset;
    int64_t count;
  };

  bool is_in_order(const Offsets& offsets) const {
    for (size_t i = 0; i < offsets.size(); ++i) {
      if (offsets[i] != static_cast<int64_t>(i) * unit_) return false;
    }
    return true;
  }

  void join_last_axes() {
    Offsets joined;
    for (const int64_t outer : axes_[axes_.size() - 2]) {
      for (const int64_t inner : axes_.back())
        joined.push_back(outer == kZeros || inner == kZeros ? kZeros : outer + inner);
    }
    axes_.pop_back();
    axes_.back() = std::move(joined);
  }

  char* walk(size_t axis, const char* from, char* to) const {
    if (axis + 1 == axes_.size()) return copy_line(from, to);
    for (const int64_t offset : axes_[axis])
      to = walk(axis + 1, from == nullptr || offset == kZeros ? nullptr : from + offset, to);
    return to;
  }

  char* copy_line(const char* from, char* to) const {
    if (from != nullptr && by_element_) {
      if (char* end = copy_elements<1, 2, 3, 4, 6, 8, 12, 16>(from, to)) return end;
    }
    for (const auto [offset, count] : runs_) {
      from == nullptr || offset == kZeros ? std::memset(to, 0, count * unit_)
                                          : std::memcpy(to, from + offset, count * unit_);
      to += count * unit_;
    }
    return to;
  }

  // Copies of a size that is known here cost no call. Null for other sizes.
  template <int kBytes, int... kOthers>
  char* copy_elements(const char* from, char* to) const {
    if (unit_ != kBytes) {
      if constexpr (sizeof...(kOthers) > 0) return copy_elements<kOthers...>(from, to);
      return nullptr;
    }
    for (const int64_t offset : std::span(axes_.back())) {
      std::memcpy(to, from + offset, kBytes);
      to += kBytes;
    }
    return to;
  }

  std::vector<Offsets> axes_;
  int64_t unit_;
  std::vector<Run> runs_;  // Of the last axis.
  bool by_element_ = false;
};

template <typename Element>
void interleave(const void* from, int64_t pixels, int64_t channels, int64_t stride, void* to) {
  for (int64_t i = 0; i < pixels; ++i) {
    for (int64_t c = 0; c < channels; ++c)
      static_cast<Element*>(to)[i * stride + c] = static_cast<const Element*>(from)[i * channels + c];
  }
}

}  // namespace

int64_t fill_index(int64_t index, int64_t size, Fill fill) {
  if (index >= 0 && index < size) return index;
  if (fill == Fill::constant) return -1;
  if (fill == Fill::nearest || size == 1) return std::clamp<int64_t>(index, 0, size - 1);
  const int64_t period = fill == Fill::wrap ? size : 2 * size - 2;
  const int64_t phase = index - floor_div(index, period) * period;
  return phase < size ? phase : period - phase;
}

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
  const int size = source.coding().bytes();
  const auto compute = [pick, size](const Region& region, const Region& box, const void* from, void* to) {
    const Shape strides = packed_strides(shape_of(box));
    std::vector<Gather::Offsets> offsets(region.size());
    for (size_t axis = 0; axis < region.size(); ++axis) {
      for (int64_t index = region[axis].begin; index < region[axis].end; ++index) {
        const int64_t at = pick(axis, index);
        offsets[axis].push_back(at < 0 ? kZeros : (at - box[axis].begin) * strides[axis] * size);
      }
    }
    Gather(std::move(offsets), size)(from, to);
  };
  return derived(source, std::move(shape), source.coding(), needs, compute);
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
  return {shape_of(full), source.coding(), [=](const Region& region, void* to) {
            Region moved = region;
            for (size_t axis = 0; axis < moved.size(); ++axis) {
              moved[axis] = {region[axis].begin + full[axis].begin, region[axis].end + full[axis].begin};
            }
            contains(all, moved) ? source.read_stored(moved, to) : filled.read_stored(region, to);
          }};
}

Raster padded(const Raster& source, const Shape& extent, Fill fill) { return window(source, whole(extent), fill); }

Raster reoriented(const Raster& source, std::vector<int> permutation, const std::vector<int>& flips) {
  if (std::ranges::is_sorted(permutation)) {
    if (flips.empty()) return source;
    permutation.resize(source.shape().size());
    std::iota(permutation.begin(), permutation.end(), 0);
  }
  const Shape shape = permuted(source.shape(), permutation);
  const auto needs = [=](Region region) {
    for (const int axis : flips) region[axis] = {shape[axis] - region[axis].end, shape[axis] - region[axis].begin};
    Region box(region.size());
    for (size_t axis = 0; axis < region.size(); ++axis) box[permutation[axis]] = region[axis];
    return box;
  };
  const int size = source.coding().bytes();
  const auto compute = [=](const Region& region, const Region& box, const void* from, void* to) {
    const Shape strides = permuted(packed_strides(shape_of(box)), permutation);
    std::vector<Gather::Offsets> offsets(region.size());
    for (size_t axis = 0; axis < region.size(); ++axis) {
      for (int64_t index = 0; index < region[axis].size(); ++index)
        offsets[axis].push_back(index * strides[axis] * size);
    }
    for (const int axis : flips) std::ranges::reverse(offsets[axis]);
    Gather(std::move(offsets), size)(from, to);
  };
  return derived(source, shape, source.coding(), needs, compute);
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

Raster slice(const Raster& source, int64_t index, int axis) {
  Shape shape = source.shape();
  shape.erase(shape.begin() + axis);
  return {shape, source.coding(), [=](Region region, void* to) {
            region.insert(region.begin() + axis, {index, index + 1});
            source.read_stored(region, to);
          }};
}

Raster with_axis(const Raster& source, int axis) {
  Shape shape = source.shape();
  shape.insert(shape.begin() + axis, 1);
  return {shape, source.coding(), [=](Region region, void* to) {
            region.erase(region.begin() + axis);
            source.read_stored(region, to);
          }};
}

Raster channels_of(const Raster& source, std::vector<int64_t> channels) {
  const Shape shape = with_channels(source.extent(), std::ssize(channels));
  return picked(source, shape, [last = shape.size() - 1, channels = std::move(channels)](size_t axis, int64_t index) {
    return axis == last ? channels[index] : index;
  });
}

Raster joined_channels(std::vector<Raster> parts) {
  constexpr int64_t kPiece = 1 << 18;
  if (parts.size() == 1) return parts.front();
  const bool alike = std::ranges::count(parts, parts.front().coding(), &Raster::coding) == std::ssize(parts);
  const Coding coding = alike ? parts.front().coding() : Coding{};
  int64_t channels = 0;
  for (const Raster& part : parts) channels += part.channels();
  const Shape shape = with_channels(parts.front().extent(), channels);
  return {shape, coding, [=, parts = std::move(parts)](const Region& region, void* to) {
            const int size = coding.bytes();
            const auto spread = size == 1 ? interleave<uint8_t> : size == 2 ? interleave<uint16_t> : interleave<float>;
            const Range wanted = region.back();
            std::vector<float> buffer;
            for_each_piece(region, kPiece, [&](Region piece) {
              char* start = static_cast<char*>(to) + offset_of(piece, region) * size;
              const int64_t pixels = element_count(piece) / wanted.size();
              int64_t first = 0;
              for (const Raster& part : parts) {
                piece.back() = intersect(Range{wanted.begin - first, wanted.end - first}, Range{0, part.channels()});
                first += part.channels();
                if (piece.back().empty()) continue;
                buffer.resize(element_count(piece));
                alike ? part.read_stored(piece, buffer.data()) : part.read(piece, buffer.data());
                spread(buffer.data(), pixels, piece.back().size(), wanted.size(), start);
                start += piece.back().size() * size;
              }
            });
          }};
}

}  // namespace ortrain::data
