// The element-wise arithmetic that host and device code share, so that both mean the same by it.
#pragma once

#include <cmath>

#include "runtime/random.h"

namespace ortrain {

// The shapes of activation that kernels know.
enum class CurveKind : unsigned char { rectifier, relu6, hard_swish, silu, gelu };
inline constexpr int kCurveCount = 5;
inline constexpr const char* kCurveNames[kCurveCount] = {"relu", "relu6", "hard_swish", "silu", "gelu"};

template <typename T>
struct CurvePoint {
  T value;
  T slope;
};

template <typename T>
ORTRAIN_HOST_DEVICE inline CurvePoint<T> curve_at(CurveKind curve, T x) {
  if (curve == CurveKind::gelu) {
    const T share = (1 + std::erf(x * T(0.70710678118654752))) / 2;
    return {x * share, share + x * std::exp(-x * x / 2) * T(0.39894228040143268)};
  }
  if (curve == CurveKind::silu) {
    const T share = 1 / (1 + std::exp(-x));
    return {x * share, share * (1 + x * (1 - share))};
  }
  if (curve == CurveKind::hard_swish) {
    if (x <= -3) return {0, 0};
    return x >= 3 ? CurvePoint<T>{x, 1} : CurvePoint<T>{x * (x + 3) / 6, x / 3 + T(0.5)};
  }
  if (x <= 0) return {0, 0};
  return curve == CurveKind::relu6 && x >= 6 ? CurvePoint<T>{6, 0} : CurvePoint<T>{x, 1};
}

// What fused kernels can apply on the way. By default, nothing.
struct Activation {
  float slope = 1;  // Of a rectifier, below zero.
  CurveKind curve = CurveKind::rectifier;

  ORTRAIN_HOST_DEVICE bool is_rectifier() const { return curve == CurveKind::rectifier; }
  ORTRAIN_HOST_DEVICE bool is_identity() const { return is_rectifier() && slope == 1; }
  bool operator==(const Activation&) const = default;
};

// Comparisons give 0 or 1.
enum class Opcode : unsigned char {
  // No operands.
  input,
  constant,
  // One operand.
  negate,
  abs,
  sign,
  floor,
  ceil,
  round,
  sqrt,
  exp,
  log,
  sin,
  cos,
  tanh,
  erf,
  sigmoid,
  softplus,
  rectify,        // a > 0 ? a : a * immediate
  curve,          // The immediate is a CurveKind.
  curve_slope,    // Its derivative, which has no gradient itself.
  stop_gradient,  // a, with a gradient of zero
  // Two operands.
  add,
  subtract,
  multiply,
  divide,
  power,
  maximum,
  minimum,
  less,
  less_equal,
  equal,
  // Three operands.
  select,  // a != 0 ? b : c
};

ORTRAIN_HOST_DEVICE constexpr int arity(Opcode opcode) {
  if (opcode <= Opcode::constant) return 0;
  if (opcode < Opcode::add) return 1;
  return opcode < Opcode::select ? 2 : 3;
}

// T is float or double. Not for Opcode::input.
template <typename T>
ORTRAIN_HOST_DEVICE inline T evaluate(Opcode opcode, T a, T b, T c, T immediate) {
  switch (opcode) {
    case Opcode::input:
    case Opcode::stop_gradient:
      return a;
    case Opcode::constant:
      return immediate;
    case Opcode::negate:
      return -a;
    case Opcode::abs:
      return std::fabs(a);
    case Opcode::sign:
      return static_cast<T>((a > 0) - (a < 0));
    case Opcode::floor:
      return std::floor(a);
    case Opcode::ceil:
      return std::ceil(a);
    case Opcode::round:
      return std::rint(a);
    case Opcode::sqrt:
      return std::sqrt(a);
    case Opcode::exp:
      return std::exp(a);
    case Opcode::log:
      return std::log(a);
    case Opcode::sin:
      return std::sin(a);
    case Opcode::cos:
      return std::cos(a);
    case Opcode::tanh:
      return std::tanh(a);
    case Opcode::erf:
      return std::erf(a);
    case Opcode::sigmoid:
      return 1 / (1 + std::exp(-a));
    case Opcode::softplus:
      return (a > 0 ? a : 0) + std::log1p(std::exp(-std::fabs(a)));
    case Opcode::rectify:
      return a > 0 ? a : a * immediate;
    case Opcode::curve:
    case Opcode::curve_slope: {
      const CurvePoint<T> point = curve_at(static_cast<CurveKind>(static_cast<int>(immediate)), a);
      return opcode == Opcode::curve ? point.value : point.slope;
    }
    case Opcode::add:
      return a + b;
    case Opcode::subtract:
      return a - b;
    case Opcode::multiply:
      return a * b;
    case Opcode::divide:
      return a / b;
    case Opcode::power:
      return std::pow(a, b);
    case Opcode::maximum:
      return a > b || std::isnan(a) ? a : b;
    case Opcode::minimum:
      return a < b || std::isnan(a) ? a : b;
    case Opcode::less:
      return a < b;
    case Opcode::less_equal:
      return a <= b;
    case Opcode::equal:
      return a == b;
    case Opcode::select:
      break;
  }
  return a != 0 ? b : c;
}

// What dropout multiplies the element with the given index in the unsplit tensor by.
ORTRAIN_HOST_DEVICE inline float dropout_factor(uint64_t layer_key, uint64_t index, float rate) {
  return uniform(layer_key, index) < rate ? 0 : 1 / (1 - rate);
}

// How an optimiser moves one element. The rules are PyTorch's.
struct UpdateRule {
  enum class Kind { sgd, momentum, adam };

  Kind kind = Kind::sgd;
  float beta1 = 0.9F;  // Also the momentum.
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  float weight_decay = 0;            // Added to the gradient.
  float decoupled_weight_decay = 0;  // AdamW's.

  // How many tensors of state go with each weight.
  ORTRAIN_HOST_DEVICE int slots() const { return static_cast<int>(kind); }
  bool operator==(const UpdateRule&) const = default;
};

// What changes from step to step, worked out once a launch.
struct UpdateStep {
  float rate = 0;
  float gradient_scale = 1;
  float first_correction = 1;   // 1 / (1 - beta1^step)
  float second_correction = 1;  // 1 / sqrt(1 - beta2^step)

  // `step` counts from 1.
  ORTRAIN_HOST_DEVICE UpdateStep(const UpdateRule& rule, float learning_rate, float scale, double step)
      : rate(learning_rate),
        gradient_scale(scale),
        first_correction(static_cast<float>(1 / (1 - std::pow(static_cast<double>(rule.beta1), step)))),
        second_correction(static_cast<float>(1 / std::sqrt(1 - std::pow(static_cast<double>(rule.beta2), step)))) {}

  // A scale that is not positive, or NaN, says that the gradients are unusable: everything keeps its value.
  ORTRAIN_HOST_DEVICE bool skipped() const { return !(gradient_scale > 0); }
};

// Slots that the rule does not have are left alone.
ORTRAIN_HOST_DEVICE inline void update_element(const UpdateRule& rule, const UpdateStep& step, float gradient,
                                               float& weight, float& first, float& second) {
  float direction = gradient * step.gradient_scale + rule.weight_decay * weight;
  if (rule.kind == UpdateRule::Kind::momentum) {
    first = rule.beta1 * first + direction;
    direction = first;
  } else if (rule.kind == UpdateRule::Kind::adam) {
    first = rule.beta1 * first + (1 - rule.beta1) * direction;
    second = rule.beta2 * second + (1 - rule.beta2) * direction * direction;
    direction = first * step.first_correction / (std::sqrt(second) * step.second_correction + rule.epsilon);
  }
  weight -= step.rate * (direction + rule.decoupled_weight_decay * weight);
}

}  // namespace ortrain
