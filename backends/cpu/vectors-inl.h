// Vectors of floats. Highway compiles a file that includes this once for each instruction set, hence the odd guard.
#if defined(ORTRAIN_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTRAIN_CPU_VECTORS_INL_H
#undef ORTRAIN_CPU_VECTORS_INL_H
#else
#define ORTRAIN_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

// For lambdas in inner loops.
#define ORTRAIN_INLINE __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace ortrain::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<decltype(kFloats)>;

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }

// Steps a pointer in unrolled code. The optimiser is not told how, or it would work out every address beforehand and
// keep them on the stack.
template <typename T>
HWY_INLINE void advance(T*& pointer, int64_t step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

// How a loop's body touches memory: a whole vector at a time, or only the first lanes of one at the end of a run.
struct AllLanes {
  static constexpr int64_t count = kLanes;
  HWY_INLINE Floats load(const float* from) const { return hn::LoadU(kFloats, from); }
  HWY_INLINE void store(Floats value, float* to) const { hn::StoreU(value, kFloats, to); }
};

struct FirstLanes {
  int64_t count;
  HWY_INLINE Floats load(const float* from) const { return hn::LoadN(kFloats, from, count); }
  HWY_INLINE void store(Floats value, float* to) const { hn::StoreN(value, kFloats, to, count); }
};

// Calls body(index, lanes) for each vector of a run.
template <typename Body>
HWY_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, AllLanes{});
  if (index < count) body(index, FirstLanes{count - index});
}

HWY_INLINE Floats activate(Floats x, Floats slope) {
  return hn::IfThenElse(hn::Gt(x, hn::Zero(kFloats)), x, hn::Mul(x, slope));
}

// A source's activation(x * scale + shift), for one vector of channels. Without a scale there is no shift.
struct Affine {
  Floats scale = splat(1);
  Floats shift = splat(0);
  Floats slope;

  template <typename Lanes>
  HWY_INLINE Affine(const float* scales, const float* shifts, float slope, int64_t index, Lanes lanes)
      : slope(splat(slope)) {
    if (scales == nullptr) return;
    scale = lanes.load(scales + index);
    shift = lanes.load(shifts + index);
  }

  HWY_INLINE Floats operator()(Floats x) const { return activate(hn::MulAdd(x, scale, shift), slope); }
  // What passes back through the activation.
  HWY_INLINE Floats gate(Floats gradient, Floats x) const {
    return hn::IfThenElse(hn::Gt(hn::MulAdd(x, scale, shift), hn::Zero(kFloats)), gradient, hn::Mul(gradient, slope));
  }
};

// The sums of a few values and of their squares. They are taken about the first value, so that single precision keeps
// the variance of data far from zero, and then moved to double.
class ShiftedMoments {
 public:
  HWY_INLINE explicit ShiftedMoments(Floats origin) : origin_(origin) {}

  HWY_INLINE void add(Floats value) {
    const Floats offset = hn::Sub(value, origin_);
    sum_ = hn::Add(sum_, offset);
    squares_ = hn::MulAdd(offset, offset, squares_);
    ++count_;
  }

  template <typename Lanes>
  HWY_INLINE void add_to(double* sums, double* squares, Lanes lanes) const {
    HWY_ALIGN float origin[kLanes], sum[kLanes], square[kLanes];
    hn::Store(origin_, kFloats, origin);
    hn::Store(sum_, kFloats, sum);
    hn::Store(squares_, kFloats, square);
    const double count = count_;
#pragma omp simd
    for (int64_t i = 0; i < lanes.count; ++i) {
      const double total = sum[i] + count * origin[i];
      sums[i] += total;
      squares[i] += square[i] + origin[i] * (total + sum[i]);
    }
  }

 private:
  Floats origin_;
  Floats sum_ = splat(0);
  Floats squares_ = splat(0);
  int count_ = 0;
};

}  // namespace ortrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
