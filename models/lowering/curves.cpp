#include "models/lowering/curves.h"

#include <algorithm>
#include <cmath>

namespace ortrain {

bool may_spell_curve(Opcode opcode) {
  using enum Opcode;
  return std::ranges::count(std::initializer_list<Opcode>{input, constant, negate, erf, sigmoid, rectify, curve, add,
                                                          subtract, multiply, divide, maximum, minimum},
                            opcode) > 0;
}

std::optional<CurveKind> curve_of(const std::function<double(double)>& formula) {
  for (int number = 1; number < kCurveCount; ++number) {
    const auto curve = static_cast<CurveKind>(number);
    // The files' constants have been rounded to floats.
    const auto agrees = [&](double x) {
      return std::abs(formula(x) - curve_at(curve, x).value) <= 2e-7 * std::min(std::abs(x), x > 0 ? HUGE_VAL : 16);
    };
    bool matches = true;
    // Steps of a tenth from 0.001 to 16, and then of a thousandfold to 1e37.
    constexpr int kNear = 102;
    for (int step = 0; matches && step <= kNear + 12; ++step) {
      const double x = 1e-3 * std::pow(1.1, std::min(step, kNear)) * std::pow(1e3, std::max(step - kNear, 0));
      matches = agrees(x) && agrees(-x);
    }
    if (matches) return curve;
  }
  return std::nullopt;
}

}  // namespace ortrain
