#include "backends/cpu/kernels/opcodes.h"

#include <cfloat>
#include <numbers>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/opcodes.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"
// Needs the above.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace ortrain::cpu::HWY_NAMESPACE {
namespace {

template <typename T, Opcode kOpcode>
HWY_FLATTEN void apply_plainly(const T* a, const T* b, const T* c, T immediate, int64_t count, T* result) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) result[i] = evaluate(kOpcode, a[i], b[i], c[i], immediate);
}

template <typename T, size_t... kOpcodes>
void apply_plainly(const Term& term, const T* a, const T* b, const T* c, int64_t count, T* result,
                   std::index_sequence<kOpcodes...> /*all*/) {
  using Loop = void (*)(const T*, const T*, const T*, T, int64_t, T*);
  static constexpr Loop kLoops[] = {apply_plainly<T, static_cast<Opcode>(kOpcodes)>...};
  kLoops[static_cast<int>(term.opcode)](a, b, c, term.immediate, count, result);
}

constexpr std::make_index_sequence<static_cast<size_t>(Opcode::select) + 1> kAllOpcodes;

// Uses `formula` where the operand lies in [low, high], and the C library for the rest, NaN included.
template <typename Formula>
HWY_INLINE void apply_within(Opcode opcode, float low, float high, const float* a, int64_t count, float* result,
                             Formula formula) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats x = hn::LoadU(kFloats, a + i);
    hn::StoreU(formula(x), kFloats, result + i);
    if (hn::AllTrue(kFloats, hn::And(hn::Ge(x, splat(low)), hn::Le(x, splat(high))))) continue;
    for (int64_t j = i; j < i + kLanes; ++j) {
      if (!(a[j] >= low && a[j] <= high)) result[j] = evaluate(opcode, a[j], 0.F, 0.F, 0.F);
    }
  }
}

HWY_INLINE Floats exp_of_minus_abs(Floats x) { return hn::Exp(kFloats, hn::Neg(hn::Abs(x))); }

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_of_minus_abs(x);
  return hn::Div(hn::IfThenElse(hn::Lt(x, splat(0)), small, splat(1)), hn::Add(small, splat(1)));
}

HWY_INLINE Floats softplus(Floats x) { return hn::Add(hn::ZeroIfNegative(x), hn::Log1p(kFloats, exp_of_minus_abs(x))); }

// Taylor's series near zero, and formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7, beyond.
HWY_INLINE Floats error_function(Floats x) {
  const Floats square = hn::Mul(x, x);
  const Floats series = polynomial(square, {-1.F / 1320, 1.F / 216, -1.F / 42, 1.F / 10, -1.F / 3, 1.F});
  const Floats near = hn::Mul(series, hn::Mul(x, splat(2 * std::numbers::inv_sqrtpi_v<float>)));
  const Floats t = hn::Div(splat(1), hn::MulAdd(hn::Abs(x), splat(0.3275911F), splat(1)));
  const Floats tail = polynomial(t, {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F, 0.F});
  const Floats far = hn::NegMulAdd(tail, exp_of_minus_abs(square), splat(1));
  return hn::IfThenElse(hn::Lt(square, splat(0.25F)), near, hn::CopySign(far, x));
}

void add_floats(const float* terms, int64_t count, double* sums) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
}

void apply_to_floats(const Term& term, const float* a, const float* b, const float* c, int64_t count, float* result) {
  const auto within = [&](float low, float high, auto formula)
                          ORTRAIN_INLINE { apply_within(term.opcode, low, high, a, count, result, formula); };
  constexpr float kHuge = 1e9F;
  constexpr float kLargestAngle = 39000;
  switch (term.opcode) {
    case Opcode::exp:
      return within(-kHuge, 88, [](Floats x) { return hn::Exp(kFloats, x); });
    case Opcode::log:
      return within(FLT_MIN, FLT_MAX, [](Floats x) { return hn::Log(kFloats, x); });
    case Opcode::sin:
      return within(-kLargestAngle, kLargestAngle, [](Floats x) { return hn::Sin(kFloats, x); });
    case Opcode::cos:
      return within(-kLargestAngle, kLargestAngle, [](Floats x) { return hn::Cos(kFloats, x); });
    case Opcode::tanh:
      return within(-kHuge, kHuge, [](Floats x) { return hn::Tanh(kFloats, x); });
    case Opcode::erf:
      return within(-1e4F, 1e4F, [](Floats x) { return error_function(x); });
    case Opcode::sigmoid:
      return within(-kHuge, kHuge, [](Floats x) { return sigmoid(x); });
    case Opcode::softplus:
      return within(-kHuge, kHuge, [](Floats x) { return softplus(x); });
    case Opcode::curve:
    case Opcode::curve_slope: {
      const Curved curved{static_cast<CurveKind>(term.immediate)};
      for (int64_t i = 0; i < count; i += kLanes) {
        const Floats x = hn::LoadU(kFloats, a + i);
        hn::StoreU(term.opcode == Opcode::curve ? curved(x) : curved.gate(splat(1), x), kFloats, result + i);
      }
      return;
    }
    default:
      return apply_plainly(term, a, b, c, count, result, kAllOpcodes);
  }
}

}  // namespace
}  // namespace ortrain::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortrain::cpu {

HWY_EXPORT(add_floats);
HWY_EXPORT(apply_to_floats);

void add_to_sums(const float* terms, int64_t count, double* sums) {
  HWY_DYNAMIC_DISPATCH(add_floats)(terms, count, sums);
}

void apply_term(const Term& term, const float* a, const float* b, const float* c, int64_t count, float* result) {
  HWY_DYNAMIC_DISPATCH(apply_to_floats)(term, a, b, c, count, result);
}

// Only statistics are double, and they are small.
void apply_term(const Term& term, const double* a, const double* b, const double* c, int64_t count, double* result) {
  for (int64_t i = 0; i < count; ++i) result[i] = evaluate(term.opcode, a[i], b[i], c[i], term.immediate);
}

}  // namespace ortrain::cpu
#endif
