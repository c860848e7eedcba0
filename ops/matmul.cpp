#include "ops/matmul.h"

#include "ops/elementwise.h"
#include "ops/reduce.h"
#include "runtime/autodiff.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

Shape batch_axes(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }
int64_t rows(const Shape& shape, bool transposed) { return shape[shape.size() - (transposed ? 1 : 2)]; }
int64_t columns(const Shape& shape, bool transposed) { return rows(shape, !transposed); }

}  // namespace

std::string MatMul::describe() const { return text("MatMul {}{}", transpose_a ? 'T' : 'N', transpose_b ? 'T' : 'N'); }

std::vector<TensorType> MatMul::infer(const std::vector<TensorType>& inputs) const {
  const Shape& a = inputs[0].shape;
  const Shape& b = inputs[1].shape;
  if (a.size() < 2 || a.size() != b.size() || columns(a, transpose_a) != rows(b, transpose_b) ||
      columns(a, transpose_a) == 0) {
    fail("matrices of {} and {} cannot be multiplied", to_string(a), to_string(b));
  }
  Shape shape = broadcast_shape(batch_axes(a), batch_axes(b));
  shape.insert(shape.end(), {rows(a, transpose_a), columns(b, transpose_b)});
  return {{shape, inputs[0].dtype}};
}

void MatMul::differentiate(GradientBuilder& builder) const {
  Graph& graph = builder.graph();
  const ValueId a = builder.input(0);
  const ValueId b = builder.input(1);
  const ValueId dy = builder.gradient();
  if (builder.wants(1)) {
    const ValueId db =
        transpose_b ? graph.add(MatMul(true, transpose_a), {dy, a}) : graph.add(MatMul(!transpose_a, false), {a, dy});
    builder.give(1, sum_to(graph, db, graph.shape(b)));
  }
  if (builder.wants(0)) {
    const ValueId da =
        transpose_a ? graph.add(MatMul(transpose_b, true), {b, dy}) : graph.add(MatMul(false, !transpose_b), {dy, b});
    builder.give(0, sum_to(graph, da, graph.shape(a)));
  }
}

Domain MatMul::domain(const Signature& signature) const {
  const Shape& result = signature.outputs[0].shape;
  const int m = static_cast<int>(result.size()) - 2;
  const int n = m + 1;
  const int k = m + 2;
  const auto links = [&](const Shape& shape, int row, int column, bool transposed) {
    AxisLinks all = broadcast_links(batch_axes(shape), result);
    all.insert(all.end(), {transposed ? column : row, transposed ? row : column});
    return all;
  };
  Domain domain{
      result,
      {links(signature.inputs[0].shape, m, k, transpose_a), links(signature.inputs[1].shape, k, n, transpose_b)},
      {links(result, m, n, false)}};
  domain.extents.push_back(columns(signature.inputs[0].shape, transpose_a));
  return domain;
}

double MatMul::flops(const Signature& signature) const {
  return 2.0 * static_cast<double>(element_count(signature.outputs[0].shape)) *
         static_cast<double>(columns(signature.inputs[0].shape, transpose_a));
}

}  // namespace ortrain
