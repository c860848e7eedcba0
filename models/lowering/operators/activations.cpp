#include <algorithm>
#include <cmath>
#include <numbers>

#include "models/lowering/operators/operators.h"
#include "ops/dropout.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

LowerFunction activation(Scalar (*formula)(Scalar x, const OnnxNode& node)) {
  return [=](Call& call) -> Arrays {
    return {mapped(call.graph, {call.input(0)}, [&](Scalars x) { return formula(x[0], call.node); })};
  };
}

// The branch that is not taken must stay finite, or its zero gradient would turn into NaN.
Scalar elu(Scalar x, double alpha, double width = 1) {
  const Scalar positive = 0 < x;
  return positive.select(x, alpha * ((positive.select(x.constant(0), x) / width).apply(Opcode::exp) - 1));
}

Scalar hard_sigmoid(Scalar x, double alpha, double beta) { return minimum(rectify(alpha * x + beta), 1); }

Scalar selu(Scalar x, const OnnxNode& node) {
  return node.real("gamma", 1.05070102F) * elu(x, node.real("alpha", 1.67326319F));
}

Arrays sigmoid(Call& call) {
  const Array& x = call.input(0);
  const Array y = mapped(call.graph, {x}, [](Scalars v) { return v[0].apply(Opcode::sigmoid); });
  if (!x.known) call.lowering.record_head(y.id, {Head::sigmoid, x.id});
  return {y};
}

Arrays parametric_relu(Call& call) {
  return {mapped(call.graph, {call.input(0), call.input(1)},
                 [](Scalars x) { return (0 < x[0]).select(x[0], x[0] * x[1]); })};
}

Arrays clip(Call& call) {
  Arrays operands{call.input(0)};
  const auto take_bound = [&](size_t slot, const char* attribute) {
    if (call.has(slot)) {
      operands.push_back(call.input(slot));
    } else if (call.node.has(attribute)) {
      operands.push_back(scalar_array(call.node.real(attribute, 0)));
    }
    return call.has(slot) || call.node.has(attribute);
  };
  const bool has_low = take_bound(1, "min");
  const bool has_high = take_bound(2, "max");
  if (operands.size() == 1) return operands;
  return {mapped(call.graph, operands, [&](Scalars x) {
    const Scalar raised = has_low ? maximum(x[0], x[1]) : x[0];
    return has_high ? minimum(raised, x.back()) : raised;
  })};
}

LowerFunction softmax_operator(bool logarithm) {
  return [=](Call& call) -> Arrays {
    const Array& x = call.input(0);
    // Before opset 13 it works on everything from the axis on.
    if (call.lowering.opset() < 13) {
      return {softmax(call, x, axes_from(x.axis(call.node.integer("axis", 1)), x.rank()), logarithm)};
    }
    return {softmax(call, x, {x.axis(call.node.integer("axis", -1))}, logarithm)};
  };
}

// The extent of the axes if they are innermost in memory, and otherwise 0.
int64_t innermost_extent(const Array& x, const std::vector<int>& axes) {
  const int64_t extent = element_count(permuted(x.shape, axes));
  int64_t inner = 1;
  for (auto axis = x.order.rbegin(); inner < extent; ++axis) {
    if (x.shape[*axis] > 1 && std::ranges::count(axes, *axis) == 0) return 0;
    inner *= x.shape[*axis];
  }
  return extent;
}

Arrays dropout(Call& call) {
  const Array& x = call.input(0);
  const double rate = call.has(1) ? call.number(1) : call.node.real("ratio", 0.5F);
  if (!(rate >= 0 && rate < 1)) fail("its rate is {}, and must be at least 0 and below 1", rate);
  if (!call.lowering.mode().dropout || rate == 0) return {x};
  const ValueId y = call.graph.add(Dropout(static_cast<float>(rate), call.lowering.next_dropout_salt()),
                                   {stored(call.graph, x, x.order), call.lowering.dropout_key()});
  return {graph_array(call.graph, y, x.order, x.type)};
}

}  // namespace

Scalar gelu(Scalar x, bool by_tanh) {
  if (by_tanh) {
    return 0.5 * x * (1 + (std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)).apply(Opcode::tanh));
  }
  return 0.5 * x * (1 + (x * (1 / std::numbers::sqrt2)).apply(Opcode::erf));
}

Array softmax(Call& call, const Array& x, const std::vector<int>& axes, bool logarithm) {
  Graph& graph = call.graph;
  const Array shifted = mapped(graph, {x, reduced(graph, x, Combiner::max, axes)},
                               [](Scalars v) { return v[0] - v[1].apply(Opcode::stop_gradient); });
  const Array powers = mapped(graph, {shifted}, [](Scalars v) { return v[0].apply(Opcode::exp); });
  const Array sum = reduced(graph, powers, Combiner::sum, axes);
  Array y = logarithm ? mapped(graph, {shifted, sum}, [](Scalars v) { return v[0] - v[1].apply(Opcode::log); })
                      : mapped(graph, {powers, sum}, [](Scalars v) { return v[0] / v[1]; });
  if (!x.known) {
    call.lowering.record_head(y.id, {logarithm ? Head::log_softmax : Head::softmax, x.id, innermost_extent(x, axes)});
  }
  return y;
}

OperatorFamily activation_operators() {
  using Node = const OnnxNode&;
  return {
      "Activations",
      "Elementwise, Reduce and Dropout",
      {{"Celu", activation([](Scalar x, Node node) { return elu(x, node.real("alpha", 1), node.real("alpha", 1)); })},
       {"Clip", clip},
       {"Dropout", dropout, "Drops in training whatever its `training_mode` says. No mask output."},
       {"Elu", activation([](Scalar x, Node node) { return elu(x, node.real("alpha", 1)); })},
       {"Gelu", activation([](Scalar x, Node node) { return gelu(x, node.word("approximate", "none") == "tanh"); })},
       {"HardSigmoid", activation([](Scalar x, Node node) {
          return hard_sigmoid(x, node.real("alpha", 0.2F), node.real("beta", 0.5F));
        })},
       {"HardSwish", activation([](Scalar x, Node) { return x * hard_sigmoid(x, 1.0 / 6, 0.5); })},
       {"LeakyRelu", activation([](Scalar x, Node node) { return rectify(x, node.real("alpha", 0.01F)); })},
       {"LogSoftmax", softmax_operator(true)},
       {"Mish", activation([](Scalar x, Node) { return x * x.apply(Opcode::softplus).apply(Opcode::tanh); })},
       {"PRelu", parametric_relu},
       {"Relu", activation([](Scalar x, Node) { return rectify(x); })},
       {"Selu", activation(selu)},
       {"Sigmoid", sigmoid},
       {"Softmax", softmax_operator(false)},
       {"Softplus", activation([](Scalar x, Node) { return x.apply(Opcode::softplus); })},
       {"Softsign", activation([](Scalar x, Node) { return x / (1 + x.apply(Opcode::abs)); })},
       {"Swish",
        activation([](Scalar x, Node node) { return x * (x * node.real("alpha", 1)).apply(Opcode::sigmoid); })},
       {"Tanh", activation([](Scalar x, Node) { return x.apply(Opcode::tanh); })},
       {"ThresholdedRelu",
        activation([](Scalar x, Node node) { return (node.real("alpha", 1) < x).select(x, x.constant(0)); })}}};
}

}  // namespace ortrain
