// All that kernels read and write in global memory goes through these.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <initializer_list>

#include "backends/cuda/device/launch.cuh"

namespace ortrain::cuda {

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Lanes {
  using Element = T;
  static constexpr int kCount = N;

  T lane[N];

  ORTRAIN_DEVICE T& operator[](int i) { return lane[i]; }
  ORTRAIN_DEVICE const T& operator[](int i) const { return lane[i]; }
};

using Packet = Lanes<float, kPacket>;
using OneFloat = Lanes<float, 1>;
using Single = Lanes<double, 1>;  // For kernels that take any type.

// NOLINTNEXTLINE(bugprone-macro-parentheses): `i` is being declared.
#define ORTRAIN_FOR_LANES(i, count) ORTRAIN_UNROLL for (int i = 0; (i) < (count); ++(i))

template <typename L>
ORTRAIN_DEVICE L splat(typename L::Element value) {
  L result;
  ORTRAIN_FOR_LANES(i, L::kCount) result[i] = value;
  return result;
}

ORTRAIN_DEVICE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
ORTRAIN_DEVICE int64_t groups_of(int64_t count, int64_t size) { return (count + size - 1) / size; }
// How many lanes of a packet that starts at `first` lie below `end`; 0 or less if none does.
ORTRAIN_DEVICE int lanes_before(int64_t end, int64_t first) { return static_cast<int>(lesser(kPacket, end - first)); }

template <typename To, typename From>
ORTRAIN_DEVICE To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

template <typename T>
ORTRAIN_DEVICE T read(const T* address) {
  announce(address, sizeof(T), Access::read);
  return *address;
}

template <typename T>
ORTRAIN_DEVICE void write(T* address, const T& value) {
  announce(address, sizeof(T), Access::write);
  *address = value;
}

#ifdef __CUDACC__
// nvcc would split this store into four, since its words come from separate conversions.
ORTRAIN_DEVICE void write(uint4* address, const uint4& value) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}
#endif

template <typename T>
ORTRAIN_DEVICE T* element(const Array& array, int64_t index) {
  return reinterpret_cast<T*>(array.data) + index;
}

template <typename T>
using Sixteen = Lanes<T, 16 / sizeof(T)>;

template <typename T>
ORTRAIN_DEVICE bool is_one_access(const T* address, int count) {
  return count >= Sixteen<T>::kCount && reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

// Up to 16 bytes, in one access where they are whole and aligned. Lanes from `count` on are zero.
template <typename T>
ORTRAIN_DEVICE Sixteen<T> read_sixteen(const T* address, int count) {
  if (is_one_access(address, count)) return same_bits<Sixteen<T>>(read(reinterpret_cast<const uint4*>(address)));
  Sixteen<T> result;
  ORTRAIN_FOR_LANES(i, Sixteen<T>::kCount) result[i] = i < count ? read(address + i) : T{};
  return result;
}

template <typename T>
ORTRAIN_DEVICE void write_sixteen(T* address, int count, const Sixteen<T>& values) {
  if (is_one_access(address, count)) return write(reinterpret_cast<uint4*>(address), same_bits<uint4>(values));
  ORTRAIN_FOR_LANES(i, Sixteen<T>::kCount) {
    if (i < count) write(address + i, values[i]);
  }
}

ORTRAIN_DEVICE float widen(uint16_t bits, DType dtype) {
  return dtype == DType::bf16 ? __bfloat162float(same_bits<__nv_bfloat16>(bits))
                              : __half2float(same_bits<__half>(bits));
}

ORTRAIN_DEVICE uint16_t narrow(float value, DType dtype) {
  return dtype == DType::bf16 ? same_bits<uint16_t>(__float2bfloat16_rn(value))
                              : same_bits<uint16_t>(__float2half_rn(value));
}

ORTRAIN_DEVICE Packet load_floats(const float* address, int count) {
  const Sixteen<float> low = read_sixteen(address, count);
  const Sixteen<float> high = read_sixteen(address + 4, count - 4);
  return {{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}};
}

ORTRAIN_DEVICE void store_floats(float* address, int count, const Packet& x) {
  write_sixteen(address, count, {{x[0], x[1], x[2], x[3]}});
  write_sixteen(address + 4, count - 4, {{x[4], x[5], x[6], x[7]}});
}

// The first `count` lanes, from `index` on. Packets hold f32, bf16 and f16.
template <typename L = Packet>
ORTRAIN_DEVICE L load(const Array& array, int64_t index, int count) {
  if (array.dtype == DType::f32) return load_floats(element<float>(array, index), count);
  const Sixteen<uint16_t> bits = read_sixteen(element<uint16_t>(array, index), count);
  Packet result;
  if (array.dtype == DType::bf16) {
    ORTRAIN_FOR_LANES(i, kPacket) result[i] = widen(bits[i], DType::bf16);
  } else {
    ORTRAIN_FOR_LANES(i, kPacket) result[i] = widen(bits[i], DType::f16);
  }
  return result;
}

ORTRAIN_DEVICE void store(const Array& array, int64_t index, int count, const Packet& values) {
  if (array.dtype == DType::f32) return store_floats(element<float>(array, index), count, values);
  Sixteen<uint16_t> bits;
  if (array.dtype == DType::bf16) {
    ORTRAIN_FOR_LANES(i, kPacket) bits[i] = narrow(values[i], DType::bf16);
  } else {
    ORTRAIN_FOR_LANES(i, kPacket) bits[i] = narrow(values[i], DType::f16);
  }
  write_sixteen(element<uint16_t>(array, index), count, bits);
}

template <>
ORTRAIN_DEVICE Single load<Single>(const Array& array, int64_t index, int /*count*/) {
  if (array.dtype == DType::f32) return {{read(element<float>(array, index))}};
  if (array.dtype == DType::f64) return {{read(element<double>(array, index))}};
  if (array.dtype == DType::i64) return {{static_cast<double>(read(element<int64_t>(array, index)))}};
  return {{widen(read(element<uint16_t>(array, index)), array.dtype)}};
}

ORTRAIN_DEVICE void store(const Array& array, int64_t index, int /*count*/, const Single& value) {
  if (array.dtype == DType::f32) return write(element<float>(array, index), static_cast<float>(value[0]));
  if (array.dtype == DType::f64) return write(element<double>(array, index), value[0]);
  if (array.dtype == DType::i64) return write(element<int64_t>(array, index), static_cast<int64_t>(value[0]));
  write(element<uint16_t>(array, index), narrow(static_cast<float>(value[0]), array.dtype));
}

// One element of a type that packets hold.
ORTRAIN_DEVICE float load_one(const Array& array, int64_t index) {
  if (array.dtype == DType::f32) return read(element<float>(array, index));
  return widen(read(element<uint16_t>(array, index)), array.dtype);
}

template <>
ORTRAIN_DEVICE OneFloat load<OneFloat>(const Array& array, int64_t index, int /*count*/) {
  return {{load_one(array, index)}};
}

ORTRAIN_DEVICE void store_one(const Array& array, int64_t index, float value) {
  if (array.dtype == DType::f32) return write(element<float>(array, index), value);
  write(element<uint16_t>(array, index), narrow(value, array.dtype));
}

// The values as an array of the type would give them back.
ORTRAIN_DEVICE Packet rounded(Packet x, DType dtype) {
  if (dtype != DType::f32) {
    ORTRAIN_FOR_LANES(i, kPacket) x[i] = widen(narrow(x[i], dtype), dtype);
  }
  return x;
}

// The two ways for a kernel to reach its packets. This one takes any mix of types, counts and alignments; but each
// access branches on those, so a thread has only one load under way at a time.
struct AnyPackets {
  static constexpr bool kRegular = false;

  static ORTRAIN_DEVICE Packet load(const Array& array, int64_t index, int count) {
    return cuda::load(array, index, count);
  }
  static ORTRAIN_DEVICE void store(const Array& array, int64_t index, int count, const Packet& values) {
    cuda::store(array, index, count, values);
  }
  static ORTRAIN_DEVICE DType type_of(const Array& array) { return array.dtype; }
  static ORTRAIN_DEVICE Packet load_parameters(const float* address, int count) { return load_floats(address, count); }
};

// For whole, aligned packets of one type, as nearly all of a U-Net's are. With no branches, loads go out together.
template <DType kType>
struct RegularPackets {
  static constexpr bool kRegular = true;

  static ORTRAIN_DEVICE Packet load(const Array& array, int64_t index, int /*count*/) {
    if constexpr (kType == DType::f32) {
      return load_parameters(element<float>(array, index), kPacket);
    } else {
      const auto bits =
          same_bits<Sixteen<uint16_t>>(read(reinterpret_cast<const uint4*>(element<uint16_t>(array, index))));
      Packet result;
      ORTRAIN_FOR_LANES(i, kPacket) result[i] = widen(bits[i], kType);
      return result;
    }
  }
  static ORTRAIN_DEVICE void store(const Array& array, int64_t index, int /*count*/, const Packet& values) {
    if constexpr (kType == DType::f32) {
      const auto halves = same_bits<Lanes<uint4, 2>>(values);
      ORTRAIN_FOR_LANES(i, 2) write(reinterpret_cast<uint4*>(element<float>(array, index)) + i, halves[i]);
    } else {
      Sixteen<uint16_t> bits;
      ORTRAIN_FOR_LANES(i, kPacket) bits[i] = narrow(values[i], kType);
      write(reinterpret_cast<uint4*>(element<uint16_t>(array, index)), same_bits<uint4>(bits));
    }
  }
  static ORTRAIN_DEVICE DType type_of(const Array& /*array*/) { return kType; }
  static ORTRAIN_DEVICE Packet load_parameters(const float* address, int /*count*/) {
    const auto* halves = reinterpret_cast<const uint4*>(address);
    return same_bits<Packet>(Lanes<uint4, 2>{{read(halves), read(halves + 1)}});
  }
};

// Calls launch(way) with RegularPackets if `may_be_regular`, the arrays that are not null have the first one's type,
// and they and the parameters are aligned. Otherwise with AnyPackets.
template <typename Launch>
void choose_packets(bool may_be_regular, std::initializer_list<Array> arrays,
                    std::initializer_list<const float*> parameters, Launch launch) {
  const auto is_aligned = [](const void* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; };
  const DType dtype = arrays.begin()->dtype;
  for (const Array& array : arrays) {
    may_be_regular = may_be_regular && (array.data == nullptr || (array.dtype == dtype && is_aligned(array.data)));
  }
  for (const float* parameter : parameters) may_be_regular = may_be_regular && is_aligned(parameter);
  if (!may_be_regular) return launch(AnyPackets{});
  if (dtype == DType::bf16) return launch(RegularPackets<DType::bf16>{});
  if (dtype == DType::f16) return launch(RegularPackets<DType::f16>{});
  launch(RegularPackets<DType::f32>{});
}

// Which packet of which row a thread has, where rows are `length` long and are not joined within a packet.
template <int N = kPacket>
struct RowPacket {
  ORTRAIN_DEVICE RowPacket(int64_t index, int64_t length)
      : row(index / groups_of(length, N)),
        first((index - row * groups_of(length, N)) * N),
        count(static_cast<int>(lesser(N, length - first))) {}

  int64_t row;
  int64_t first;
  int count;
};

// A position along the axes of a PixelBox.
using Pixel = Lanes<int64_t, kPixelAxes>;

ORTRAIN_DEVICE Pixel pixel_at(const PixelBox& box, int64_t index) {
  Pixel pixel;
  ORTRAIN_UNROLL for (int axis = kPixelAxes - 1; axis > 0; --axis) {
    const int64_t rest = index / box.extent[axis];
    pixel[axis] = box.origin[axis] + index - rest * box.extent[axis];
    index = rest;
  }
  pixel[0] = box.origin[0] + index;
  return pixel;
}

// -1 outside the box.
ORTRAIN_DEVICE int64_t index_in(const PixelBox& box, const Pixel& pixel) {
  int64_t index = 0;
  bool inside = true;
  ORTRAIN_FOR_LANES(axis, kPixelAxes) {
    const int64_t position = pixel[axis] - box.origin[axis];
    inside = inside && position >= 0 && position < box.extent[axis];
    index = index * box.extent[axis] + position;
  }
  return inside ? index : -1;
}

// Compiled once, so that the many kernels that mostly meet rectifiers stay short.
ORTRAIN_OUTLINED Packet along_curve(CurveKind curve, bool slopes, Packet x) {
  ORTRAIN_FOR_LANES(i, kPacket) {
    const CurvePoint<float> point = curve_at(curve, x[i]);
    x[i] = slopes ? point.slope : point.value;
  }
  return x;
}

ORTRAIN_DEVICE float rectified(const Activation& activation, float x) { return x > 0 ? x : x * activation.slope; }

ORTRAIN_DEVICE Packet activated(const Activation& activation, Packet x) {
  if (!activation.is_rectifier()) return along_curve(activation.curve, false, x);
  ORTRAIN_FOR_LANES(i, kPacket) x[i] = rectified(activation, x[i]);
  return x;
}

// What passes back through the activation at x.
ORTRAIN_DEVICE Packet gated(const Activation& activation, Packet gradient, const Packet& x) {
  if (activation.is_rectifier()) {
    ORTRAIN_FOR_LANES(i, kPacket) gradient[i] = x[i] > 0 ? gradient[i] : gradient[i] * activation.slope;
  } else {
    const Packet slopes = along_curve(activation.curve, true, x);
    ORTRAIN_FOR_LANES(i, kPacket) gradient[i] *= slopes[i];
  }
  return gradient;
}

// An Affine's numbers for one packet of channels.
template <typename Packets>
struct AffineLanes {
  ORTRAIN_DEVICE AffineLanes(const Affine& affine, int64_t sample, int64_t channel, int count)
      : scale(splat<Packet>(1)), shift(splat<Packet>(0)), activation(affine.activation) {
    const int64_t index = sample * affine.sample_stride + channel;
    if (affine.scale != nullptr) scale = Packets::load_parameters(affine.scale + index, count);
    if (affine.shift != nullptr) shift = Packets::load_parameters(affine.shift + index, count);
  }

  ORTRAIN_DEVICE Packet linear(Packet x) const {
    ORTRAIN_FOR_LANES(i, kPacket) x[i] = x[i] * scale[i] + shift[i];
    return x;
  }
  ORTRAIN_DEVICE Packet values(const Packet& x) const { return activated(activation, linear(x)); }
  ORTRAIN_DEVICE Packet gate(const Packet& gradient, const Packet& x) const {
    return gated(activation, gradient, linear(x));
  }

  Packet scale;
  Packet shift;
  Activation activation;
};

}  // namespace ortrain::cuda
