#include "ops/elementwise.h"

#include <algorithm>
#include <optional>

#include "ops/movement.h"
#include "ops/normalize.h"
#include "ops/reduce.h"
#include "runtime/autodiff.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

ValueId with_rank(Graph& graph, ValueId x, size_t rank) {
  Shape shape = graph.shape(x);
  shape.insert(shape.begin(), rank - shape.size(), 1);
  return reshape(graph, x, shape);
}

// Adds the expression with only the inputs that its results need.
std::vector<ValueId> add_pruned(Graph& graph, Expression expression, const std::vector<ValueId>& inputs,
                                const Shape& shape, std::vector<DType> dtypes) {
  std::vector<ValueId> used;
  for (int input : expression.prune()) used.push_back(with_rank(graph, inputs[input], shape.size()));
  return graph.add_node(std::make_shared<const Elementwise>(std::move(expression), shape, std::move(dtypes)), used);
}

Expression identity() {
  Expression expression;
  expression.results = {Scalar::input(expression, 0).term()};
  return expression;
}

bool has_f64(const Graph& graph, const std::vector<ValueId>& values) {
  return std::ranges::any_of(values, [&](ValueId value) { return graph.dtype(value) == DType::f64; });
}

// The backward formula, whose inputs are the forward node's inputs, some of its outputs, and their gradients.
struct BackwardFormula {
  Expression expression;
  std::vector<ValueId> inputs;
  std::vector<std::optional<Scalar>> gradients;  // Of the forward terms.

  Scalar read(ValueId value) {
    inputs.push_back(value);
    return Scalar::input(expression, static_cast<int>(inputs.size()) - 1);
  }
  void accumulate(int term, Scalar gradient) {
    gradients[term] = gradients[term] ? *gradients[term] + gradient : gradient;
  }
};

void derive(const Expression& forward, GradientBuilder& builder, BackwardFormula& backward) {
  std::vector<int> input_terms;
  for (int i = 0; i < builder.input_count(); ++i) input_terms.push_back(backward.read(builder.input(i)).term());
  const bool in_double = has_f64(builder.graph(), backward.inputs);
  std::vector<Scalar> values;
  for (int term : backward.expression.inline_terms(forward, input_terms))
    values.emplace_back(backward.expression, term);

  backward.gradients.resize(forward.terms.size());
  for (int output = 0; output < std::ssize(forward.results); ++output) {
    if (builder.gradient(output) == kNoValue) continue;
    const int term = forward.results[output];
    backward.accumulate(term, backward.read(builder.gradient(output)));
    // An activation's result is read anyway by the next layer's gradient, and reading it here frees its operand.
    if (arity(forward.terms[term].opcode) == 1 && !in_double) values[term] = backward.read(builder.output(output));
  }
  for (size_t term = forward.terms.size(); term-- > 0;) {
    if (!backward.gradients[term]) continue;
    for (auto [operand, share] : chain_rule(forward.terms[term], values[term], values, *backward.gradients[term])) {
      backward.accumulate(operand, share);
    }
  }
}

}  // namespace

Elementwise::Elementwise(Expression expression, Shape shape, std::vector<DType> dtypes)
    : expression(std::move(expression)), shape(std::move(shape)), dtypes(std::move(dtypes)) {}

std::string Elementwise::describe() const { return text("Elementwise {{{}}}", expression.to_string()); }

std::vector<TensorType> Elementwise::infer(const std::vector<TensorType>& inputs) const {
  check(std::ssize(expression.terms) <= kMaxTerms && std::ssize(inputs) <= kMaxExpressionInputs &&
            std::ssize(dtypes) <= kMaxExpressionResults && dtypes.size() == expression.results.size(),
        "a formula of {} terms, {} inputs and {} results", expression.terms.size(), inputs.size(), dtypes.size());
  for (const TensorType& input : inputs) {
    if (input.shape.size() != shape.size() || broadcast_shape(input.shape, shape) != shape) {
      fail("a tensor of {} cannot be broadcast to {}", to_string(input.shape), to_string(shape));
    }
  }
  std::vector<TensorType> outputs;
  for (DType dtype : dtypes) outputs.push_back({shape, dtype});
  return outputs;
}

InputRole Elementwise::role(const Signature& signature, int input) const {
  return signature.inputs[input].shape == shape ? InputRole::activation : InputRole::broadcast;
}

void Elementwise::differentiate(GradientBuilder& builder) const {
  Graph& graph = builder.graph();
  BackwardFormula backward;
  derive(expression, builder, backward);

  // Small tensors get all their gradients from one launch. Large ones get a node each, which can then be dropped,
  // fused or reduced by itself.
  constexpr int64_t kSmall = 1 << 14;
  const size_t per_node = element_count(shape) <= kSmall ? kMaxExpressionResults : 1;
  std::vector<int> waiting;
  const auto flush = [&] {
    std::vector<DType> types;
    for (int input : waiting) types.push_back(graph.dtype(builder.input(input)));
    const std::vector<ValueId> results = add_pruned(graph, backward.expression, backward.inputs, shape, types);
    for (size_t i = 0; i < waiting.size(); ++i) {
      builder.give(waiting[i], sum_to(graph, results[i], graph.shape(builder.input(waiting[i]))));
    }
    waiting.clear();
    backward.expression.results.clear();
  };
  for (size_t term = 0; term < expression.terms.size(); ++term) {
    if (expression.terms[term].opcode != Opcode::input || !backward.gradients[term]) continue;
    const int input = static_cast<int>(expression.terms[term].immediate);
    if (!builder.wants(input)) continue;
    const Term& result = backward.expression.terms[backward.gradients[term]->term()];
    if (result.opcode == Opcode::input) {
      const ValueId summed =
          sum_to(graph, backward.inputs[static_cast<int>(result.immediate)], graph.shape(builder.input(input)));
      builder.give(input, cast(graph, summed, graph.dtype(builder.input(input))));
      continue;
    }
    waiting.push_back(input);
    backward.expression.results.push_back(backward.gradients[term]->term());
    if (waiting.size() == per_node) flush();
  }
  if (!waiting.empty()) flush();
}

std::vector<ValueId> map_many(Graph& graph, const std::vector<ValueId>& inputs, const std::vector<DType>& dtypes,
                              const std::function<std::vector<Scalar>(Scalars)>& formula) {
  Expression expression;
  std::vector<Scalar> scalars;
  Shape shape;
  for (ValueId input : inputs) {
    scalars.push_back(Scalar::input(expression, static_cast<int>(scalars.size())));
    try {
      shape = broadcast_shape(shape, graph.shape(input));
    } catch (const Error& error) {
      fail("'{}': {}", graph.layer, error.what());
    }
  }
  for (Scalar result : formula(scalars)) expression.results.push_back(result.term());
  return add_pruned(graph, std::move(expression), inputs, shape, dtypes);
}

ValueId map(Graph& graph, const std::vector<ValueId>& inputs, const std::function<Scalar(Scalars)>& formula) {
  const bool wide = std::ranges::all_of(inputs, [&](ValueId value) { return graph.dtype(value) == DType::f64; });
  return map_many(graph, inputs, {wide ? DType::f64 : DType::f32}, [&](Scalars x) { return std::vector{formula(x)}; })
      .front();
}

ValueId add(Graph& graph, ValueId a, ValueId b) {
  return map(graph, {a, b}, [](Scalars x) { return x[0] + x[1]; });
}

ValueId multiply(Graph& graph, ValueId a, ValueId b) {
  return map(graph, {a, b}, [](Scalars x) { return x[0] * x[1]; });
}

ValueId scale(Graph& graph, ValueId x, double factor) {
  return factor == 1 ? x : map(graph, {x}, [&](Scalars v) { return v[0] * factor; });
}

ValueId cast(Graph& graph, ValueId x, DType dtype) {
  return graph.dtype(x) == dtype ? x : add_pruned(graph, identity(), {x}, graph.shape(x), {dtype}).front();
}

ValueId broadcast(Graph& graph, ValueId x, const Shape& shape) {
  if (graph.shape(x).size() > shape.size()) {
    fail("'{}': a tensor of {} cannot be broadcast to {}", graph.layer, to_string(graph.shape(x)), to_string(shape));
  }
  x = with_rank(graph, x, shape.size());
  return graph.shape(x) == shape ? x : add_pruned(graph, identity(), {x}, shape, {graph.dtype(x)}).front();
}

ValueId fill(Graph& graph, const Shape& shape, double value, DType dtype) {
  return add_pruned(graph, {{{Opcode::constant, {}, value}}, {0}}, {}, shape, {dtype}).front();
}

Shape broadcast_shape(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 0; i < shorter.size(); ++i) {
    int64_t& extent = result[result.size() - shorter.size() + i];
    if (extent == 1) extent = shorter[i];
    if (shorter[i] != 1 && shorter[i] != extent) {
      fail("tensors of {} and {} cannot be broadcast together", to_string(a), to_string(b));
    }
  }
  return result;
}

std::vector<ValueId> differentiate(Graph& graph, ValueId loss, const std::vector<ValueId>& sources, ValueId seed) {
  absorb_activations(graph);
  graph.phase = Phase::backward;
  if (seed == kNoValue) seed = fill(graph, graph.shape(loss), 1, graph.dtype(loss));
  return reverse_walk(graph, loss, seed, sources, add);
}

std::optional<Activation> Elementwise::as_activation() const {
  const std::vector<Term>& terms = expression.terms;
  const bool lone = terms.size() == 2 && expression.results == std::vector{1} && terms[0].opcode == Opcode::input;
  if (!lone || dtypes[0] != DType::f32) return std::nullopt;
  if (terms[1].opcode == Opcode::curve) return Activation{0, static_cast<CurveKind>(terms[1].immediate)};
  if (terms[1].opcode != Opcode::rectify) return std::nullopt;
  return Activation{static_cast<float>(terms[1].immediate)};
}

bool Elementwise::is_sum() const {
  const std::vector<Term>& terms = expression.terms;
  return terms.size() == 3 && expression.results == std::vector{2} && terms[0].opcode == Opcode::input &&
         terms[1].opcode == Opcode::input && terms[2].opcode == Opcode::add &&
         terms[2].operands[0] != terms[2].operands[1];
}

}  // namespace ortrain
