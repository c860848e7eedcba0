// Formulas on single elements: what an Elementwise op computes.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "ops/arithmetic.h"

namespace ortrain {

struct Term {
  Opcode opcode = Opcode::constant;
  std::array<int, 3> operands{};  // Earlier terms. Those past the opcode's arity are 0.
  double immediate = 0;           // The constant, the slope, the curve, or the number of the input.

  bool operator==(const Term&) const = default;
};

// Interpreters may count on these. Fusion stops at them, and larger formulas are an internal error.
inline constexpr int kMaxTerms = 96;
inline constexpr int kMaxExpressionInputs = 12;
inline constexpr int kMaxExpressionResults = 6;

struct Expression {
  std::vector<Term> terms;
  std::vector<int> results;

  // Gives the index of an equal term if there is one.
  int add(const Term& term);
  // Appends `other`, with the given terms in place of its inputs, and gives where each of its terms went.
  std::vector<int> inline_terms(const Expression& other, const std::vector<int>& inputs);
  // Drops the terms and inputs that no result needs, and gives the former number of each input that is left.
  std::vector<int> prune();
  std::string to_string() const;
};

// A term of an expression under construction, so that formulas can be written as formulas.
class Scalar {
 public:
  Scalar(Expression& expression, int term) : expression_(&expression), term_(term) {}
  static Scalar input(Expression& expression, int number);

  int term() const { return term_; }
  Scalar constant(double value) const;
  Scalar apply(Opcode opcode, double immediate = 0) const;
  Scalar apply(Opcode opcode, Scalar second) const;
  // `chosen` where this is not zero, else `otherwise`.
  Scalar select(Scalar chosen, Scalar otherwise) const;

 private:
  Expression* expression_;
  int term_;
};

#define ORTRAIN_BINARY(function, opcode)                                            \
  inline Scalar function(Scalar a, Scalar b) { return a.apply(Opcode::opcode, b); } \
  inline Scalar function(Scalar a, double b) { return function(a, a.constant(b)); } \
  inline Scalar function(double a, Scalar b) { return function(b.constant(a), b); }
ORTRAIN_BINARY(operator+, add)
ORTRAIN_BINARY(operator-, subtract)
ORTRAIN_BINARY(operator*, multiply)
ORTRAIN_BINARY(operator/, divide)
ORTRAIN_BINARY(operator<, less)
ORTRAIN_BINARY(operator<=, less_equal)
ORTRAIN_BINARY(equal, equal)
ORTRAIN_BINARY(power, power)
ORTRAIN_BINARY(maximum, maximum)
ORTRAIN_BINARY(minimum, minimum)
#undef ORTRAIN_BINARY

inline Scalar operator-(Scalar a) { return a.apply(Opcode::negate); }
inline Scalar rectify(Scalar a, double slope = 0) { return a.apply(Opcode::rectify, slope); }

// The chain rule through one term: what each operand receives of `gradient`. Operands that receive nothing are left
// out. `values` gives the forward value of each term in the expression that `gradient` belongs to.
std::vector<std::pair<int, Scalar>> chain_rule(const Term& term, Scalar result, const std::vector<Scalar>& values,
                                               Scalar gradient);

}  // namespace ortrain
