#include "data/raster/raster.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "data/raster/vectors.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain::data {
namespace {

constexpr int64_t kPieceBytes = kMiB;
constexpr int64_t kMostHeldBytes = 8 * kMiB;
constexpr int64_t kSlackBytes = 4;

using Bytes = std::unique_ptr<uint8_t[]>;

Bytes bytes_for(const Region& region, int64_t element_bytes) {
  return std::make_unique_for_overwrite<uint8_t[]>(element_count(region) * element_bytes + kSlackBytes);
}

struct Derivation {
  Raster source;
  int element_bytes;
  Needs needs;
  ComputeStored compute;

  // Halves `part` until it and what it needs are small.
  void read(const Region& part, const Region& region, uint8_t* elements) const {
    const Region box = needs(part);
    const int source_bytes = source.coding().bytes();
    const auto longest = std::ranges::max_element(part, {}, &Range::size);
    // A part that is an unbroken run is made where it belongs, so its own size costs nothing.
    const bool in_place = is_contiguous(part, region);
    const int64_t bytes =
        std::max(element_count(box) * source_bytes, in_place ? 0 : element_count(part) * element_bytes);
    if (bytes > kPieceBytes && longest->size() > 1) {
      const auto first =
          std::ranges::find_if(part, [&](Range range) { return 4 * range.size() > longest->size() + 3; });
      const Range range = *first;
      const int64_t middle = range.begin + range.size() / 2;
      Region half = part;
      for (Range side : {Range{range.begin, middle}, Range{middle, range.end}}) {
        half[first - part.begin()] = side;
        read(half, region, elements);
      }
      return;
    }
    const Bytes from = bytes_for(box, source_bytes);
    source.read_stored(box, from.get());
    if (in_place) return compute(part, box, from.get(), elements + offset_of(part, region) * element_bytes);
    const Bytes to = bytes_for(part, element_bytes);
    compute(part, box, from.get(), to.get());
    copy_box(part, to.get(), part, elements, region, element_bytes);
  }
};

Raster widened(const Raster& source) {
  if (source.coding().type == Coding::Type::f32) return source;
  return {source.shape(), [source](const Region& region, float* to) { source.read(region, to); }};
}

Needs all_channels_of(const Raster& source) {
  return [channels = source.channels()](Region region) {
    if (!region.empty()) region.back() = {0, channels};
    return region;
  };
}

}  // namespace

Raster::Raster(Shape shape, Reader reader)
    : Raster(std::move(shape), {}, [reader = std::move(reader)](const Region& region, void* elements) {
        reader(region, static_cast<float*>(elements));
      }) {}

Raster::Raster(Shape shape, Coding coding, StoredReader reader)
    : shape_(std::move(shape)), coding_(coding), reader_(std::make_shared<const StoredReader>(std::move(reader))) {}

Raster::Raster(Tensor tensor) : shape_(tensor.shape()) {
  if (tensor.dtype() != DType::f32) tensor = tensor.converted(DType::f32);
  reader_ = std::make_shared<const StoredReader>([held = std::move(tensor)](const Region& region, void* elements) {
    copy_box(region, held.data(), whole(held.shape()), elements, region, sizeof(float));
  });
}

Shape Raster::extent() const { return shape_.empty() ? shape_ : Shape(shape_.begin(), shape_.end() - 1); }

void Raster::read_stored(const Region& region, void* elements) const {
  if (!reader_ || region.size() != shape_.size() || !contains(whole(shape_), region)) {
    bug("reading {} of a raster of shape {}", to_string(region), to_string(shape_));
  }
  if (!is_empty(region)) (*reader_)(region, elements);
}

void Raster::read(const Region& region, float* elements) const {
  // Narrow elements are read into the end of the result, and spread forwards from there.
  const int64_t count = element_count(region);
  uint8_t* stored = reinterpret_cast<uint8_t*>(elements + count) - count * coding_.bytes();
  read_stored(region, stored);
  if (coding_.type != Coding::Type::f32) widen(stored, coding_, count, elements);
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

Raster derived(const Raster& source, Shape shape, Coding coding, Needs needs, ComputeStored compute) {
  return {std::move(shape), coding,
          [derivation = Derivation{source, coding.bytes(), std::move(needs), std::move(compute)}](
              const Region& region, void* to) { derivation.read(region, region, static_cast<uint8_t*>(to)); }};
}

Raster derived(const Raster& source, Shape shape, Needs needs, Compute compute) {
  return derived(widened(source), std::move(shape), {}, std::move(needs),
                 [compute = std::move(compute)](const Region& region, const Region& box, const void* from, void* to) {
                   compute(region, box, static_cast<const float*>(from), static_cast<float*>(to));
                 });
}

Raster constant(Shape shape, float value) {
  return {std::move(shape),
          [value](const Region& region, float* to) { std::fill_n(to, element_count(region), value); }};
}

Raster divided(const Raster& source, float divisor) {
  if (divisor == 1) return source;
  if (const Coding coding = source.coding(); coding.type != Coding::Type::f32) {
    return {source.shape(), Coding{coding.type, coding.divisor * divisor},
            [source](const Region& region, void* to) { source.read_stored(region, to); }};
  }
  return {source.shape(), [=](const Region& region, float* to) {
            source.read(region, to);
            for (float& value : std::span(to, element_count(region))) value /= divisor;
          }};
}

Raster held(const Raster& source) {
  struct Holder {
    Raster source;
    std::mutex mutex;
    Bytes elements;
  };
  const int size = source.coding().bytes();
  if (element_count(source.shape()) * size > kMostHeldBytes) return source;
  const auto holder = std::make_shared<Holder>();
  holder->source = source;
  return {source.shape(), source.coding(), [holder, size, all = whole(source.shape())](const Region& region, void* to) {
            if (const std::lock_guard lock(holder->mutex); holder->source) {
              holder->elements = bytes_for(all, size);
              holder->source.read_stored(all, holder->elements.get());
              holder->source = {};
            }
            copy_box(region, holder->elements.get(), all, to, region, size);
          }};
}

Raster changed(const Raster& source, const PixelChange& change) {
  const int64_t channels = source.channels();
  const Raster some_channels = mapped(source, channels, [=](const float* from, float* to, int64_t pixels) {
    std::copy_n(from, pixels * channels, to);
    change(to, pixels);
  });
  return {source.shape(), [=](const Region& region, float* to) {
            if (!region.empty() && region.back().size() != channels) return some_channels.read(region, to);
            source.read(region, to);
            change(to, element_count(region) / channels);
          }};
}

Raster mapped(const Raster& source, int64_t channels, PixelMap map) {
  const int64_t source_channels = source.channels();
  const auto compute = [=, map = std::move(map)](const Region& region, const Region& box, const float* from,
                                                 float* to) {
    const int64_t pixels = element_count(box) / source_channels;
    if (region.empty() || region.back().size() == channels) return map(from, to, pixels);
    std::vector<float> all(pixels * channels);
    map(from, all.data(), pixels);
    const Region wanted = {{0, pixels}, region.back()};
    copy_box(wanted, all.data(), whole({pixels, channels}), to, wanted, sizeof(float));
  };
  return derived(source, source.shape().empty() ? Shape{} : with_channels(source.extent(), channels),
                 all_channels_of(source), compute);
}

Raster looked_up(const Raster& bytes, int64_t channels, std::vector<uint8_t> table) {
  check(bytes.coding().type == Coding::Type::u8 && bytes.channels() == 1 && std::ssize(table) == 256 * channels,
        "a table does not fit its raster");
  const auto compute = [=, table = std::move(table)](const Region& region, const Region& box, const void* from,
                                                     void* to) {
    const Range wanted = region.empty() ? Range{0, 1} : region.back();
    const std::span indices(static_cast<const uint8_t*>(from), element_count(box));
    const uint8_t* rows = table.data() + wanted.begin;
    auto* next = static_cast<uint8_t*>(to);
    if (wanted.size() == 1) {
      std::ranges::transform(indices, next, [rows, channels](uint8_t index) { return rows[index * channels]; });
    } else {
      for (const uint8_t index : indices) next = std::copy_n(rows + index * channels, wanted.size(), next);
    }
  };
  return derived(bytes, bytes.shape().empty() ? Shape{} : with_channels(bytes.extent(), channels), {Coding::Type::u8},
                 all_channels_of(bytes), compute);
}

}  // namespace ortrain::data
