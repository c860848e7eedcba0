#include <limits>

#include "models/lowering/operators/operators.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

using Binary = Scalar (*)(Scalar, Scalar);

Scalar truncated(Scalar x) { return x.apply(Opcode::sign) * x.apply(Opcode::abs).apply(Opcode::floor); }
Scalar is_zero(Scalar x) { return equal(x, 0); }

LowerFunction unary(Opcode opcode) {
  return [=](Call& call) -> Arrays {
    return {mapped(call.graph, {call.input(0)}, [=](Scalars x) { return x[0].apply(opcode); })};
  };
}

Array combined(Call& call, const Array& a, const Array& b, Binary binary) {
  return mapped(call.graph, {a, b}, [=](Scalars x) { return binary(x[0], x[1]); });
}

LowerFunction binary(Binary function) {
  return [=](Call& call) -> Arrays { return {combined(call, call.input(0), call.input(1), function)}; };
}

Array accumulated(Call& call, Binary function) {
  Array result = call.input(0);
  for (size_t slot = 1; slot < call.node.inputs.size(); ++slot)
    result = combined(call, result, call.input(slot), function);
  return result;
}

LowerFunction variadic(Binary function) {
  return [=](Call& call) -> Arrays { return {accumulated(call, function)}; };
}

LowerFunction predicate(size_t arity, Scalar (*formula)(Scalars)) {
  return [=](Call& call) -> Arrays {
    if (call.node.inputs.size() != arity) fail("it must have {} inputs", arity);
    return {mapped(call.graph, call.inputs(), formula, ElementType::boolean)};
  };
}

Arrays divide(Call& call) {
  const bool whole = !is_floating(call.input(0).type);
  return {mapped(call.graph, {call.input(0), call.input(1)},
                 [&](Scalars x) { return whole ? truncated(x[0] / x[1]) : x[0] / x[1]; })};
}

Arrays modulo(Call& call) {
  const bool like_dividend = call.node.integer("fmod", 0) != 0;
  return {mapped(call.graph, {call.input(0), call.input(1)}, [&](Scalars x) {
    const Scalar ratio = x[0] / x[1];
    return x[0] - x[1] * (like_dividend ? truncated(ratio) : ratio.apply(Opcode::floor));
  })};
}

Arrays raise(Call& call) {
  const Array& exponent = call.input(1);
  const double literal = exponent.known && exponent.size() == 1 ? call.number(1) : 0;
  return {mapped(call.graph, {call.input(0), exponent}, [&](Scalars x) {
    if (literal == 2) return x[0] * x[0];
    return literal == 3 ? x[0] * x[0] * x[0] : power(x[0], x[1]);
  })};
}

Arrays mean(Call& call) {
  const Array sum = accumulated(call, [](Scalar a, Scalar b) { return a + b; });
  const auto count = static_cast<double>(call.node.inputs.size());
  return {mapped(call.graph, {sum}, [&](Scalars x) { return x[0] / count; })};
}

Arrays where(Call& call) {
  return {mapped(
      call.graph, {call.input(0), call.input(1), call.input(2)}, [](Scalars x) { return x[0].select(x[1], x[2]); },
      call.input(1).type)};
}

Arrays is_infinite(Call& call) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const bool above = call.node.integer("detect_positive", 1) != 0;
  const bool below = call.node.integer("detect_negative", 1) != 0;
  const auto formula = [&](Scalars x) {
    return equal(x[0], kInfinity) * (above ? 1 : 0) + equal(x[0], -kInfinity) * (below ? 1 : 0);
  };
  return {mapped(call.graph, {call.input(0)}, formula, ElementType::boolean)};
}

// Graphs compute in f32 whatever the type, so a cast only has to round.
Array converted(Graph& graph, Array x, ElementType type) {
  if (type == ElementType::boolean) {
    return mapped(graph, {x}, [](Scalars v) { return 1 - is_zero(v[0]); }, type);
  }
  if (is_floating(x.type) && !is_floating(type)) {
    return mapped(graph, {x}, [](Scalars v) { return truncated(v[0]); }, type);
  }
  if (x.known && x.known->dtype() != host_dtype(type)) return known_array(*x.known, type);
  if (x.type != type) x.reshaped_from = nullptr;
  x.type = type;
  return x;
}

}  // namespace

OperatorFamily arithmetic_operators() {
  return {
      "Arithmetic and logic",
      "Elementwise",
      {{"Abs", unary(Opcode::abs)},
       {"Add", binary([](Scalar a, Scalar b) { return a + b; })},
       {"And", predicate(2, [](Scalars x) { return minimum(x[0], x[1]); })},
       {"Cast",
        [](Call& call) -> Arrays {
          return {converted(call.graph, call.input(0), element_type(call.node.integer("to")))};
        },
        "Activations stay float32: a cast to float16 changes nothing, and integers are exact up to 2^24."},
       {"CastLike", [](Call& call) -> Arrays { return {converted(call.graph, call.input(0), call.input(1).type)}; }},
       {"Ceil", unary(Opcode::ceil)},
       {"Cos", unary(Opcode::cos)},
       {"Div", divide},
       {"Equal", predicate(2, [](Scalars x) { return equal(x[0], x[1]); })},
       {"Erf", unary(Opcode::erf)},
       {"Erfc",
        [](Call& call) -> Arrays {
          return {mapped(call.graph, {call.input(0)}, [](Scalars x) { return 1 - x[0].apply(Opcode::erf); })};
        },
        "Not in ONNX, but tf2onnx writes it for Keras's GELU."},
       {"Exp", unary(Opcode::exp)},
       {"Floor", unary(Opcode::floor)},
       {"Greater", predicate(2, [](Scalars x) { return x[1] < x[0]; })},
       {"GreaterOrEqual", predicate(2, [](Scalars x) { return x[1] <= x[0]; })},
       {"IsInf", is_infinite},
       {"IsNaN", predicate(1, [](Scalars x) { return 1 - equal(x[0], x[0]); })},
       {"Less", predicate(2, [](Scalars x) { return x[0] < x[1]; })},
       {"LessOrEqual", predicate(2, [](Scalars x) { return x[0] <= x[1]; })},
       {"Log", unary(Opcode::log)},
       {"Max", variadic([](Scalar a, Scalar b) { return maximum(a, b); })},
       {"Mean", mean},
       {"Min", variadic([](Scalar a, Scalar b) { return minimum(a, b); })},
       {"Mod", modulo},
       {"Mul", binary([](Scalar a, Scalar b) { return a * b; })},
       {"Neg", unary(Opcode::negate)},
       {"Not", predicate(1, [](Scalars x) { return is_zero(x[0]); })},
       {"Or", predicate(2, [](Scalars x) { return maximum(x[0], x[1]); })},
       {"Pow", raise},
       {"Reciprocal",
        [](Call& call) -> Arrays { return {mapped(call.graph, {call.input(0)}, [](Scalars x) { return 1 / x[0]; })}; }},
       {"Round", unary(Opcode::round)},
       {"Sign", unary(Opcode::sign)},
       {"Sin", unary(Opcode::sin)},
       {"Sqrt", unary(Opcode::sqrt)},
       {"Sub", binary([](Scalar a, Scalar b) { return a - b; })},
       {"Sum", variadic([](Scalar a, Scalar b) { return a + b; })},
       {"Where", where},
       {"Xor", predicate(2, [](Scalars x) { return 1 - equal(x[0], x[1]); })}}};
}

}  // namespace ortrain
