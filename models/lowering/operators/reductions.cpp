#include <algorithm>

#include "models/lowering/operators/operators.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

using Axes = const std::vector<int>&;
using Reducer = std::function<Array(Graph&, const Array&, Axes)>;

Array without_axes_unless_kept(Call& call, const Array& x, Axes axes) {
  if (call.node.integer("keepdims", 1) != 0) return x;
  std::vector<int> rest = plain_order(x.rank());
  std::erase_if(rest, [&](int axis) { return std::ranges::count(axes, axis) > 0; });
  return reshaped(call.graph, x, permuted(x.shape, rest));
}

LowerFunction reduction(Reducer reducer) {
  return [reducer = std::move(reducer)](Call& call) -> Arrays {
    const Array& x = call.input(0);
    std::vector<int> axes = call.axes(1, "axes", x.rank());
    if (axes.empty() && call.node.integer("noop_with_empty_axes", 0) == 0) axes = plain_order(x.rank());
    return {without_axes_unless_kept(call, reducer(call.graph, x, axes), axes)};
  };
}

Reducer plain(Combiner combiner) {
  return [=](Graph& graph, const Array& x, Axes axes) { return reduced(graph, x, combiner, axes); };
}

Array sum_of(Graph& graph, const Arrays& operands, Axes axes, const Formula& term) {
  return reduced(graph, mapped(graph, operands, term), Combiner::sum, axes);
}

Array sum_of_magnitudes(Graph& graph, const Array& x, Axes axes) {
  return sum_of(graph, {x}, axes, [](Scalars v) { return v[0].apply(Opcode::abs); });
}

Array sum_of_squares(Graph& graph, const Array& x, Axes axes) {
  return sum_of(graph, {x}, axes, [](Scalars v) { return v[0] * v[0]; });
}

// With a gradient of zero at zero, where the root's own is infinite.
Array euclidean_norm(Graph& graph, const Array& x, Axes axes) {
  return mapped(graph, {sum_of_squares(graph, x, axes)}, [](Scalars v) {
    return v[0].select(v[0].select(v[0], v[0].constant(1)).apply(Opcode::sqrt), v[0].constant(0));
  });
}

Array log_sum(Graph& graph, const Array& x, Axes axes) {
  return mapped(graph, {reduced(graph, x, Combiner::sum, axes)}, [](Scalars v) { return v[0].apply(Opcode::log); });
}

Array log_sum_of_powers(Graph& graph, const Array& x, Axes axes) {
  const Array top = mapped(graph, {reduced(graph, x, Combiner::max, axes)},
                           [](Scalars v) { return v[0].apply(Opcode::stop_gradient); });
  const Array sum = sum_of(graph, {x, top}, axes, [](Scalars v) { return (v[0] - v[1]).apply(Opcode::exp); });
  return mapped(graph, {sum, top}, [](Scalars v) { return v[0].apply(Opcode::log) + v[1]; });
}

// Exporters multiply out parts of shapes with it, so the axes are short.
Array product(Graph& graph, Array x, Axes axes) {
  constexpr int64_t kMaxFactors = 64;
  for (const int axis : axes) {
    if (x.shape[axis] > kMaxFactors) fail("it multiplies {} factors, and {} are supported", x.shape[axis], kMaxFactors);
    Array result = picked(graph, x, {{axis, {x.shape[axis] > 0 ? 0 : -1}}}, 1);
    for (int64_t i = 1; i < x.shape[axis]; ++i) {
      result = mapped(graph, {result, picked(graph, x, {{axis, {i}}})}, [](Scalars v) { return v[0] * v[1]; });
    }
    x = result;
  }
  return x;
}

LowerFunction position_of(Combiner extreme) {
  return [=](Call& call) -> Arrays {
    const Array& x = call.input(0);
    const int axis = x.axis(call.node.integer("axis", 0));
    const bool last = call.node.integer("select_last_index", 0) != 0;
    Shape line(x.rank(), 1);
    line[axis] = x.shape[axis];
    const Array numbers = reshaped(call.graph, integer_array(positions(0, x.shape[axis])), line);
    const double elsewhere = last ? -1 : static_cast<double>(x.shape[axis]);
    const Array candidates = mapped(
        call.graph, {x, reduced(call.graph, x, extreme, {axis}), numbers},
        [&](Scalars v) { return equal(v[0], v[1]).select(v[2], v[2].constant(elsewhere)); }, ElementType::int64);
    const Array position = reduced(call.graph, candidates, last ? Combiner::max : Combiner::min, {axis});
    return {without_axes_unless_kept(call, position, {axis})};
  };
}

Arrays cumulative_sum(Call& call) {
  Array x = call.input(0);
  if (call.input(1).size() != 1) fail("it must be given one axis");
  const int axis = x.axis(call.integers(1).front());
  const int64_t extent = x.shape[axis];
  const int64_t direction = call.node.integer("reverse", 0) != 0 ? 1 : -1;
  const auto shifted = [&](int64_t distance) {
    std::vector<int64_t> sources = positions(direction * distance, extent);
    std::ranges::replace_if(sources, [&](int64_t source) { return source >= extent; }, -1);
    return picked(call.graph, x, {{axis, sources}});
  };
  if (call.node.integer("exclusive", 0) != 0) x = shifted(1);
  // After each round, a position holds the sum of twice as many.
  for (int64_t distance = 1; distance < extent; distance *= 2) {
    x = mapped(call.graph, {x, shifted(distance)}, [](Scalars v) { return v[0] + v[1]; });
  }
  return {x};
}

}  // namespace

OperatorFamily reduction_operators() {
  return {
      "Reductions",
      "Reduce and Elementwise",
      {{"ArgMax", position_of(Combiner::max), "Has no gradient. At the end of a network, its scores stand in for it."},
       {"ArgMin", position_of(Combiner::min)},
       {"CumSum", cumulative_sum},
       {"ReduceL1", reduction(sum_of_magnitudes)},
       {"ReduceL2", reduction(euclidean_norm)},
       {"ReduceLogSum", reduction(log_sum)},
       {"ReduceLogSumExp", reduction(log_sum_of_powers)},
       {"ReduceMax", reduction(plain(Combiner::max))},
       {"ReduceMean", reduction(averaged)},
       {"ReduceMin", reduction(plain(Combiner::min))},
       {"ReduceProd", reduction(product), "Along axes of up to 64 elements."},
       {"ReduceSum", reduction(plain(Combiner::sum))},
       {"ReduceSumSquare", reduction(sum_of_squares)}}};
}

}  // namespace ortrain
