#include "ops/window.h"

#include <algorithm>

#include "runtime/error.h"

namespace ortrain {
namespace {

void require_channel_affine(const Shape& scale, const Shape& x) {
  Shape expected(x.size(), 1);
  expected.back() = x.back();
  if (!scale.empty() && scale[0] != 1) expected[0] = x[0];
  if (scale != expected) fail("a scale or shift of {} does not suit a tensor of {}", to_string(scale), to_string(x));
}

}  // namespace

int64_t WindowAxis::strided_extent(int64_t dense_extent, int64_t far_pad) const {
  return floor_div(dense_extent + pad + far_pad - span(), stride) + 1;
}

Range WindowAxis::dense_range(Range strided, int64_t dense_extent) const {
  if (strided.empty()) return {};
  const Range range =
      intersect({strided.begin * stride - pad, (strided.end - 1) * stride - pad + span()}, {0, dense_extent});
  return range.empty() ? Range{} : range;
}

Range WindowAxis::strided_range(Range dense, int64_t strided_extent) const {
  if (dense.empty()) return {};
  const Range touching{ceil_div(dense.begin + pad - span() + 1, stride), floor_div(dense.end - 1 + pad, stride) + 1};
  const Range range = intersect(touching, {0, strided_extent});
  return range.empty() ? Range{} : range;
}

Window local_window(const Window& window, const Operand& dense, const Operand& strided) {
  Window local = window;
  const Shape shifts = window_shifts(window, dense.region, strided.region);
  for (size_t axis = 0; axis < window.size(); ++axis) local[axis].pad += shifts[axis];
  return local;
}

Shape window_shifts(const Window& window, const Region& dense, const Region& strided) {
  Shape shifts;
  for (size_t axis = 1; axis <= window.size(); ++axis)
    shifts.push_back(dense[axis].begin - strided[axis].begin * window[axis - 1].stride);
  return shifts;
}

std::string to_string(const Window& window) {
  const auto list = [&](int64_t WindowAxis::* field) {
    Shape values;
    for (const WindowAxis& axis : window) values.push_back(axis.*field);
    return to_string(values);
  };
  return text("{} stride {} dilation {} pad {}", list(&WindowAxis::size), list(&WindowAxis::stride),
              list(&WindowAxis::dilation), list(&WindowAxis::pad));
}

bool is_pointwise(const Window& window, const Shape& dense, const Shape& strided) {
  const auto is_point = [](const WindowAxis& axis) { return axis.size == 1 && axis.stride == 1 && axis.pad == 0; };
  return std::ranges::all_of(window, is_point) && spatial_extents(dense) == spatial_extents(strided);
}

void require_valid(const Window& window, const Shape& extents) {
  if (window.empty() || window.size() > 3) fail("it has {} spatial axes; 1 to 3 are supported", window.size());
  for (const WindowAxis& axis : window) {
    if (axis.size < 1 || axis.stride < 1 || axis.dilation < 1) fail("the window {} is not valid", to_string(window));
  }
  check(extents.size() == window.size(), "{} extents for a window of {} axes", extents.size(), window.size());
  for (int64_t extent : extents) {
    if (extent < 1) fail("its result would be {}: the input is too small. Use a larger size.", to_string(extents));
  }
}

Shape activation_shape(int64_t batch, const Shape& extents, int64_t channels) {
  Shape shape = extents;
  shape.insert(shape.begin(), batch);
  shape.push_back(channels);
  return shape;
}

Shape spatial_extents(const Shape& activation) { return {activation.begin() + 1, activation.end() - 1}; }

int input_count(const Sources& sources) {
  int count = 0;
  for (const Source& source : sources) count += source.input_count();
  return count;
}

std::string to_string(Activation activation) {
  return activation.is_rectifier() ? text("slope {}", activation.slope)
                                   : kCurveNames[static_cast<int>(activation.curve)];
}

std::string to_string(const Sources& sources) {
  std::string result;
  for (const Source& source : sources) {
    result += result.empty() ? "" : " ++ ";
    result += source.affine ? "affine" : "plain";
    if (!source.activation.is_identity()) result += " " + to_string(source.activation);
  }
  return "[" + result + "]";
}

Shape joined_shape(const Sources& sources, const std::vector<TensorType>& inputs, int first, size_t spatial_rank) {
  Shape joined;
  for (const Source& source : sources) {
    const Shape& shape = inputs.at(first).shape;
    if (shape.size() != spatial_rank + 2)
      fail("its input is {}, but must have {} axes", to_string(shape), spatial_rank + 2);
    for (int i = 1; i < source.input_count(); ++i) require_channel_affine(inputs.at(first + i).shape, shape);
    const int64_t earlier_channels = joined.empty() ? 0 : joined.back();
    if (!joined.empty() && !std::equal(shape.begin(), shape.end() - 1, joined.begin())) {
      fail("tensors of {} and {} cannot be joined along the channels", to_string(joined), to_string(shape));
    }
    joined = shape;
    joined.back() += earlier_channels;
    first += source.input_count();
  }
  return joined;
}

AxisLinks activation_links(size_t rank) {
  AxisLinks links(rank, kNoAxis);
  for (int axis = 0; axis + 1 < std::ssize(links); ++axis) links[axis] = axis;
  return links;
}

AxisLinks per_channel_links(const Shape& shape) {
  AxisLinks links(shape.size(), kNoAxis);
  if (shape[0] != 1) links[0] = 0;
  return links;
}

void append_links(const Sources& sources, const Signature& signature, Domain& domain) {
  for (const Source& source : sources) {
    for (int i = 0; i < source.input_count(); ++i) {
      const Shape& shape = signature.inputs[domain.inputs.size()].shape;
      domain.inputs.push_back(i == 0 ? activation_links(shape.size()) : per_channel_links(shape));
    }
  }
}

Region dense_region(const Window& window, const Region& part, const Shape& dense) {
  Region region = whole(dense);
  region[0] = part[0];
  for (size_t i = 1; i <= window.size(); ++i) region[i] = window[i - 1].dense_range(part[i], dense[i]);
  return region;
}

Region strided_region(const Window& window, const Region& part, const Shape& strided) {
  Region region = whole(strided);
  region[0] = part[0];
  for (size_t i = 1; i <= window.size(); ++i) region[i] = window[i - 1].strided_range(part[i], strided[i]);
  return region;
}

bool is_activation(const Sources& sources, int input) {
  for (const Source& source : sources) {
    if (input == 0) return true;
    input -= source.input_count();
  }
  return false;
}

}  // namespace ortrain
