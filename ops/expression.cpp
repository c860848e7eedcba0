#include "ops/expression.h"

#include <algorithm>
#include <numbers>

#include "runtime/error.h"

namespace ortrain {
namespace {

constexpr std::array kOpcodeNames{"input", "constant",   "negate",   "abs",     "sign",  "floor",       "ceil",
                                  "round", "sqrt",       "exp",      "log",     "sin",   "cos",         "tanh",
                                  "erf",   "sigmoid",    "softplus", "rectify", "curve", "curve_slope", "stop_gradient",
                                  "add",   "subtract",   "multiply", "divide",  "power", "maximum",     "minimum",
                                  "less",  "less_equal", "equal",    "select"};
static_assert(kOpcodeNames.size() == static_cast<size_t>(Opcode::select) + 1);

// Where it can, a derivative is written in terms of the result, so that the operand need not be kept.
Scalar through_unary(const Term& term, Scalar x, Scalar y, Scalar gradient) {
  switch (term.opcode) {
    case Opcode::negate:
      return -gradient;
    case Opcode::abs:
      return gradient * x.apply(Opcode::sign);
    case Opcode::sqrt:
      return gradient * 0.5 / y;
    case Opcode::exp:
      return gradient * y;
    case Opcode::log:
      return gradient / x;
    case Opcode::sin:
      return gradient * x.apply(Opcode::cos);
    case Opcode::cos:
      return -gradient * x.apply(Opcode::sin);
    case Opcode::tanh:
      return gradient * (1 - y * y);
    case Opcode::erf:
      return gradient * (2 * std::numbers::inv_sqrtpi) * (-(x * x)).apply(Opcode::exp);
    case Opcode::sigmoid:
      return gradient * y * (1 - y);
    case Opcode::softplus:
      return gradient * x.apply(Opcode::sigmoid);
    case Opcode::curve:
      return gradient * x.apply(Opcode::curve_slope, term.immediate);
    case Opcode::rectify: {
      const Scalar below = term.immediate == 0 ? gradient.constant(0) : gradient * term.immediate;
      return (0 < (term.immediate >= 0 ? y : x)).select(gradient, below);
    }
    default:
      bug("{} is not a differentiable function of one operand", kOpcodeNames[static_cast<int>(term.opcode)]);
  }
}

}  // namespace

int Expression::add(const Term& term) {
  const auto index = std::ranges::find(terms, term) - terms.begin();
  if (index == std::ssize(terms)) terms.push_back(term);
  return static_cast<int>(index);
}

std::vector<int> Expression::inline_terms(const Expression& other, const std::vector<int>& inputs) {
  std::vector<int> moved;
  for (Term term : other.terms) {
    for (int i = 0; i < arity(term.opcode); ++i) term.operands[i] = moved[term.operands[i]];
    moved.push_back(term.opcode == Opcode::input ? inputs[static_cast<int>(term.immediate)] : add(term));
  }
  return moved;
}

std::vector<int> Expression::prune() {
  std::vector<bool> needed(terms.size());
  for (int result : results) needed[result] = true;
  for (size_t index = terms.size(); index-- > 0;) {
    for (int i = 0; needed[index] && i < arity(terms[index].opcode); ++i) needed[terms[index].operands[i]] = true;
  }
  std::vector<Term> kept;
  std::vector<int> moved(terms.size());
  std::vector<int> inputs;
  for (size_t index = 0; index < terms.size(); ++index) {
    if (!needed[index]) continue;
    Term term = terms[index];
    for (int i = 0; i < arity(term.opcode); ++i) term.operands[i] = moved[term.operands[i]];
    if (term.opcode == Opcode::input) {
      inputs.push_back(static_cast<int>(term.immediate));
      term.immediate = static_cast<double>(inputs.size() - 1);
    }
    moved[index] = static_cast<int>(kept.size());
    kept.push_back(term);
  }
  terms = std::move(kept);
  for (int& result : results) result = moved[result];
  return inputs;
}

std::string Expression::to_string() const {
  std::vector<std::string> names;
  std::string steps;
  for (const Term& term : terms) {
    if (arity(term.opcode) == 0) {
      names.push_back(text("{}{}", term.opcode == Opcode::input ? "x" : "", term.immediate));
      continue;
    }
    names.push_back(text("t{}", names.size()));
    steps += text("{} = {}", names.back(), kOpcodeNames[static_cast<int>(term.opcode)]);
    for (int i = 0; i < arity(term.opcode); ++i) steps += " " + names[term.operands[i]];
    steps += term.immediate != 0 ? text(" {}; ", term.immediate) : "; ";
  }
  steps += "give";
  for (int result : results) steps += " " + names[result];
  return steps;
}

Scalar Scalar::input(Expression& expression, int number) {
  return {expression, expression.add({Opcode::input, {}, static_cast<double>(number)})};
}

Scalar Scalar::constant(double value) const { return {*expression_, expression_->add({Opcode::constant, {}, value})}; }

Scalar Scalar::apply(Opcode opcode, double immediate) const {
  return {*expression_, expression_->add({opcode, {term_}, immediate})};
}

Scalar Scalar::apply(Opcode opcode, Scalar second) const {
  return {*expression_, expression_->add({opcode, {term_, second.term_}})};
}

Scalar Scalar::select(Scalar chosen, Scalar otherwise) const {
  return {*expression_, expression_->add({Opcode::select, {term_, chosen.term_, otherwise.term_}})};
}

std::vector<std::pair<int, Scalar>> chain_rule(const Term& term, Scalar result, const std::vector<Scalar>& values,
                                               Scalar gradient) {
  const auto [first, second, third] = term.operands;
  const Scalar a = values[first];
  const Scalar b = values[second];
  const Scalar zero = gradient.constant(0);
  switch (term.opcode) {
    case Opcode::input:
    case Opcode::constant:
    case Opcode::sign:
    case Opcode::floor:
    case Opcode::ceil:
    case Opcode::round:
    case Opcode::stop_gradient:
    case Opcode::less:
    case Opcode::less_equal:
    case Opcode::equal:
      return {};
    case Opcode::add:
      return {{first, gradient}, {second, gradient}};
    case Opcode::subtract:
      return {{first, gradient}, {second, -gradient}};
    case Opcode::multiply:
      return {{first, gradient * b}, {second, gradient * a}};
    case Opcode::divide:
      return {{first, gradient / b}, {second, -(gradient / b) * result}};
    case Opcode::power:
      return {{first, equal(b, 0).select(zero, gradient * b * power(a, b - 1))},
              {second, equal(a, 0).select(zero, gradient * result * a.apply(Opcode::log))}};
    case Opcode::maximum:
      return {{first, (b < a).select(gradient, zero)}, {second, (b < a).select(zero, gradient)}};
    case Opcode::minimum:
      return {{first, (a < b).select(gradient, zero)}, {second, (a < b).select(zero, gradient)}};
    case Opcode::select:
      return {{second, a.select(gradient, zero)}, {third, a.select(zero, gradient)}};
    default:
      return {{first, through_unary(term, a, result, gradient)}};
  }
}

}  // namespace ortrain
