#include "data/raster/vectors.h"

#include <algorithm>
#include <cstring>
#include <numbers>

#include "runtime/random.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "data/raster/vectors.cpp"
#include <hwy/foreach_target.h>
// After foreach_target.h, which includes this file once for each instruction set.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ortrain::data::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Type = Coding::Type;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::RebindToSigned<decltype(kFloats)> kIntegers;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<decltype(kFloats)>;
using Integers = hn::Vec<decltype(kIntegers)>;

template <typename Stored>
void widen_from(const void* from, float divisor, int64_t count, float* to) {
  const hn::Rebind<Stored, decltype(kFloats)> narrow;
  const auto convert = [&](const void* bytes, int64_t lanes) HWY_ATTR {
    Stored stored[kLanes] = {};
    std::memcpy(stored, bytes, lanes * sizeof(Stored));
    return hn::Div(hn::ConvertTo(kFloats, hn::PromoteTo(kIntegers, hn::LoadU(narrow, stored))),
                   hn::Set(kFloats, divisor));
  };
  const auto* bytes = static_cast<const char*>(from);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) hn::StoreU(convert(bytes + i * sizeof(Stored), kLanes), kFloats, to + i);
  if (i < count) hn::StoreN(convert(bytes + i * sizeof(Stored), count - i), kFloats, to + i, count - i);
}

void widen(const void* from, Coding coding, int64_t count, float* to) {
  if (coding.type == Type::u8) widen_from<uint8_t>(from, coding.divisor, count, to);
  if (coding.type == Type::u16) widen_from<uint16_t>(from, coding.divisor, count, to);
  if (coding.type == Type::i16) widen_from<int16_t>(from, coding.divisor, count, to);
}

// Lanes past the end repeat the first place, so that they too lie in the patch.
HWY_INLINE Floats load_places(const float* places, int64_t lanes) {
  return lanes == kLanes ? hn::LoadU(kFloats, places) : hn::LoadNOr(hn::Set(kFloats, *places), kFloats, places, lanes);
}

HWY_INLINE Integers offsets_along(const Patch& patch, int axis, Floats whole_places) {
  return hn::Mul(hn::Sub(hn::ConvertTo(kIntegers, whole_places), hn::Set(kIntegers, patch.origin[axis])),
                 hn::Set(kIntegers, patch.strides[axis]));
}

HWY_INLINE Floats mixed(Floats a, Floats b, Floats share) { return hn::MulAdd(share, hn::Sub(b, a), a); }

// The element `index` of those that a word holds.
template <typename Stored>
HWY_INLINE Floats element_of(Integers word, int index) {
  constexpr int kBits = 8 * sizeof(Stored);
  if constexpr (std::is_same_v<Stored, float>) {
    return hn::BitCast(kFloats, word);
  } else if constexpr (std::is_signed_v<Stored>) {
    return hn::ConvertTo(kFloats, hn::ShiftRight<32 - kBits>(hn::ShiftLeftSame(word, 32 - kBits * (index + 1))));
  } else {
    return hn::ConvertTo(kFloats,
                         hn::And(hn::ShiftRightSame(word, kBits * index), hn::Set(kIntegers, (1 << kBits) - 1)));
  }
}

// Writes channels that lie in a vector each, pixel by pixel.
HWY_INLINE void store_pixels(const float* planes, int channels, int64_t lanes, float* to) {
  const auto plane = [&](int c) HWY_ATTR { return hn::LoadU(kFloats, planes + c * kLanes); };
  if (lanes == kLanes && channels == 1) return hn::StoreU(plane(0), kFloats, to);
  if (lanes == kLanes && channels == 3) return hn::StoreInterleaved3(plane(0), plane(1), plane(2), kFloats, to);
  for (int64_t i = 0; i < lanes; ++i) {
    for (int c = 0; c < channels; ++c) *to++ = planes[c * kLanes + i];
  }
}

// One gather fetches four bytes of a corner: all the channels of an 8-bit colour pixel.
template <typename Stored, int kAxes>
void sample_linear_from(const Patch& patch, const Places& places, int64_t count, float* to) {
  constexpr int kCorners = 1 << kAxes;
  constexpr int kInWord = 4 / sizeof(Stored);
  const Floats divisor = hn::Set(kFloats, patch.coding.divisor);
  std::vector<float> planes(patch.channels * kLanes);
  std::array<const char*, kCorners> corners{};
  for (int corner = 0; corner < kCorners; ++corner) {
    corners[corner] = static_cast<const char*>(patch.elements);
    for (int axis = 0; axis < kAxes; ++axis) corners[corner] += (corner >> axis & 1) * patch.strides[axis];
  }
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t lanes = std::min(kLanes, count - i);
    Integers offsets = hn::Zero(kIntegers);
    Floats shares[kAxes];
    for (int axis = 0; axis < kAxes; ++axis) {
      const Floats place = load_places(places[axis] + i, lanes);
      shares[axis] = hn::Sub(place, hn::Floor(place));
      offsets = hn::Add(offsets, offsets_along(patch, axis, hn::Floor(place)));
    }
    for (int first = 0; first < patch.channels; first += kInWord) {
      Integers words[kCorners];
      for (int corner = 0; corner < kCorners; ++corner) {
        const auto* start = reinterpret_cast<const int32_t*>(corners[corner] + first * sizeof(Stored));
        words[corner] = hn::GatherOffset(kIntegers, start, offsets);
      }
      for (int c = first; c < std::min(first + kInWord, patch.channels); ++c) {
        Floats values[kCorners];
        for (int corner = 0; corner < kCorners; ++corner) values[corner] = element_of<Stored>(words[corner], c - first);
        for (int axis = kAxes - 1; axis >= 0; --axis) {
          for (int corner = 0; corner < 1 << axis; ++corner)
            values[corner] = mixed(values[corner], values[corner + (1 << axis)], shares[axis]);
        }
        hn::StoreU(hn::Div(values[0], divisor), kFloats, &planes[c * kLanes]);
      }
    }
    store_pixels(planes.data(), patch.channels, lanes, to + i * patch.channels);
  }
}

template <typename Stored>
void sample_linear_from(const Patch& patch, const Places& places, int64_t count, float* to) {
  patch.axes == 2 ? sample_linear_from<Stored, 2>(patch, places, count, to)
                  : sample_linear_from<Stored, 3>(patch, places, count, to);
}

void sample_linear(const Patch& patch, const Places& places, int64_t count, float* to) {
  if (patch.coding.type == Type::u8) sample_linear_from<uint8_t>(patch, places, count, to);
  if (patch.coding.type == Type::u16) sample_linear_from<uint16_t>(patch, places, count, to);
  if (patch.coding.type == Type::i16) sample_linear_from<int16_t>(patch, places, count, to);
  if (patch.coding.type == Type::f32) sample_linear_from<float>(patch, places, count, to);
}

void sample_nearest(const Patch& patch, const Places& places, int64_t count, void* to) {
  const int bytes = patch.channels * patch.coding.bytes();
  const auto* from = static_cast<const char*>(patch.elements);
  auto* next = static_cast<char*>(to);
  for (int64_t i = 0; i < count; i += kLanes) {
    const int64_t lanes = std::min(kLanes, count - i);
    Integers offsets = hn::Zero(kIntegers);
    for (int axis = 0; axis < patch.axes; ++axis) {
      const Floats place = hn::Add(load_places(places[axis] + i, lanes), hn::Set(kFloats, 0.5F));
      offsets = hn::Add(offsets, offsets_along(patch, axis, hn::Floor(place)));
    }
    int32_t each[kLanes];
    hn::StoreU(offsets, kIntegers, each);
    if (bytes == 1) {
      for (int64_t lane = 0; lane < lanes; ++lane) *next++ = from[each[lane]];
    } else {
      for (int64_t lane = 0; lane < lanes; ++lane) next = std::copy_n(from + each[lane], bytes, next);
    }
  }
}

// Box and Muller's transform.
void draw_gaussians(uint64_t key, uint64_t first, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    float radii[kLanes];
    float angles[kLanes];
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      radii[lane] = 1 - uniform(key, 2 * (first + i + lane));
      angles[lane] = 2 * std::numbers::pi_v<float> * uniform(key, 2 * (first + i + lane) + 1);
    }
    const Floats radius = hn::Sqrt(hn::Abs(hn::Mul(hn::Set(kFloats, 2), hn::Log(kFloats, hn::LoadU(kFloats, radii)))));
    hn::StoreN(hn::Mul(radius, hn::Cos(kFloats, hn::LoadU(kFloats, angles))), kFloats, to + i, count - i);
  }
}

void raise_to(float* values, int64_t count, float power) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats value = hn::Max(hn::LoadN(kFloats, values + i, count - i), hn::Set(kFloats, 1e-30F));
    hn::StoreN(hn::Exp(kFloats, hn::Mul(hn::Log(kFloats, value), hn::Set(kFloats, power))), kFloats, values + i,
               count - i);
  }
}

}  // namespace
}  // namespace ortrain::data::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortrain::data {

HWY_EXPORT(widen);
HWY_EXPORT(sample_linear);
HWY_EXPORT(sample_nearest);
HWY_EXPORT(draw_gaussians);
HWY_EXPORT(raise_to);

void widen(const void* from, Coding coding, int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(widen)(from, coding, count, to);
}

void sample_linear(const Patch& patch, const Places& places, int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(sample_linear)(patch, places, count, to);
}

void sample_nearest(const Patch& patch, const Places& places, int64_t count, void* to) {
  HWY_DYNAMIC_DISPATCH(sample_nearest)(patch, places, count, to);
}

void draw_gaussians(uint64_t key, uint64_t first, int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(draw_gaussians)(key, first, count, to);
}

void raise_to(float* values, int64_t count, float power) { HWY_DYNAMIC_DISPATCH(raise_to)(values, count, power); }

}  // namespace ortrain::data
#endif
