// Tells which activation a formula is, however it is written.
#pragma once

#include <functional>
#include <optional>

#include "ops/arithmetic.h"

namespace ortrain {

// Whether a formula with this opcode in it may be a curve. The others jump, or hide from the gradient.
bool may_spell_curve(Opcode opcode);

// The curve, other than the rectifier, that a short formula of such opcodes agrees with from near zero to the largest
// floats.
std::optional<CurveKind> curve_of(const std::function<double(double)>& formula);

}  // namespace ortrain
