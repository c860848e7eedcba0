// The geometry and the fused operands that convolutions and pooling share.
// Their tensors are channels-last: [N, spatial..., C], with one to three spatial axes.
#pragma once

#include <string>
#include <vector>

#include "ops/arithmetic.h"
#include "runtime/backend.h"

namespace ortrain {

// Along one spatial axis, position p of the strided side looks at positions p * stride - pad + k * dilation of the
// dense side, for k below size. Whatever lies outside the dense side is padding, so the extents of the two sides
// settle the padding at the far end.
struct WindowAxis {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad = 0;

  int64_t span() const { return dilation * (size - 1) + 1; }
  // The extent of the strided side, rounded down, given the padding at the far end.
  int64_t strided_extent(int64_t dense_extent, int64_t far_pad) const;
  // What a range of one side touches of the other, clipped to that side's extent.
  Range dense_range(Range strided, int64_t dense_extent) const;
  Range strided_range(Range dense, int64_t strided_extent) const;
  bool operator==(const WindowAxis&) const = default;
};

using Window = std::vector<WindowAxis>;

// The window between two operands in their own coordinates, each counted from the corner of its region.
// Its padding can be negative: then the first positions of the dense operand are in no window.
Window local_window(const Window& window, const Operand& dense, const Operand& strided);
// What that adds to the padding along each axis.
Shape window_shifts(const Window& window, const Region& dense, const Region& strided);
std::string to_string(const Window& window);
// Whether each pixel of one side looks at the same pixel of the other, and at no more.
bool is_pointwise(const Window& window, const Shape& dense, const Shape& strided);
// Throws an Error unless the window and the spatial extents of its result make sense.
void require_valid(const Window& window, const Shape& extents);

Shape activation_shape(int64_t batch, const Shape& extents, int64_t channels);
Shape spatial_extents(const Shape& activation);

// How an op reads one activation. It is one input, x, or if `affine` three: x, scale and shift, the last two f32 and
// of one shape, [1 or N, 1..., C]. The op sees activation(x * scale + shift), and padding comes after that.
struct Source {
  bool affine = false;
  Activation activation;

  int input_count() const { return affine ? 3 : 1; }
  bool is_plain() const { return !affine && activation.is_identity(); }
};

// Several sources, whose inputs follow one another, stand for their concatenation along the channels.
using Sources = std::vector<Source>;

int input_count(const Sources& sources);
std::string to_string(const Sources& sources);
std::string to_string(Activation activation);

// What the ops of this family share in their rules. Their domains are [N, spatial...]: channels stay whole.
// The shape that the sources, starting at input `first`, stand for. Throws an Error if they do not fit together.
Shape joined_shape(const Sources& sources, const std::vector<TensorType>& inputs, int first, size_t spatial_rank);
AxisLinks activation_links(size_t rank);
AxisLinks per_channel_links(const Shape& shape);
void append_links(const Sources& sources, const Signature& signature, Domain& domain);
// The region of a tensor on the other side of the window from a part.
Region dense_region(const Window& window, const Region& part, const Shape& dense);
Region strided_region(const Window& window, const Region& part, const Shape& strided);
// Whether `input`, counted from the first of the sources, is an x and not a scale or shift.
bool is_activation(const Sources& sources, int input);

}  // namespace ortrain
