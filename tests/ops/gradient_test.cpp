// Each primitive's gradient against finite differences, both by the reference evaluator.
#include <gtest/gtest.h>

#include "ops/elementwise.h"
#include "ops/reduce.h"
#include "tests/ops/cases.h"
#include "tests/ops/reference.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

// The loss is the sum of the outputs times random weights.
Tensor loss_weights(const Shape& shape, size_t output) { return random_tensor(shape, 1000 + output); }

double loss(const OpCase& example) {
  const std::vector<Tensor> outputs = evaluate_reference(*example.op, example.inputs);
  double sum = 0;
  for (size_t index = 0; index < outputs.size(); ++index) {
    const Tensor weights = loss_weights(outputs[index].shape(), index);
    for (int64_t i = 0; i < weights.size(); ++i) sum += outputs[index].at(i) * weights.at(i);
  }
  return sum;
}

// Zeros for an input that the loss does not depend on.
std::vector<Tensor> gradients(const OpCase& example) {
  Graph graph;
  NamedTensors given;
  std::vector<ValueId> inputs;
  std::vector<ValueId> sources;
  for (const Tensor& tensor : example.inputs) {
    const std::string name = std::to_string(inputs.size());
    given[name] = tensor;
    inputs.push_back(graph.add_input(name, tensor.type()));
    if (tensor.dtype() != DType::i64) sources.push_back(inputs.back());
  }
  const std::vector<ValueId> outputs = graph.add_node(example.op, inputs);
  ValueId total = graph.add_constant(Tensor::filled({}, 0));
  for (size_t index = 0; index < outputs.size(); ++index) {
    const ValueId weights = graph.add_constant(loss_weights(graph.shape(outputs[index]), index));
    total = add(graph, total, sum_all(graph, multiply(graph, outputs[index], weights)));
  }
  const std::vector<ValueId> found = differentiate(graph, total, sources);
  const std::vector<Tensor> values = evaluate_reference(graph, given);
  std::vector<Tensor> result;
  for (size_t i = 0; i < found.size(); ++i) {
    result.push_back(found[i] == kNoValue ? Tensor(graph.shape(sources[i])) : values[found[i]]);
  }
  return result;
}

double finite_difference(OpCase example, size_t input, int64_t element) {
  constexpr double kStep = 5e-4;
  Tensor& tensor = example.inputs[input];
  const double middle = tensor.at(element);
  tensor.set(element, middle + kStep);
  const double high = tensor.at(element);
  const double above = loss(example);
  tensor.set(element, middle - kStep);
  return (above - loss(example)) / (high - tensor.at(element));
}

// Large cases are there for the kernels' blocking; the rules do not depend on size.
bool is_large(const OpCase& example) {
  return example.inputs[0].size() > 10000 || example.op->flops(example.signature()) > 2e6;
}

TEST(Gradients, MatchFiniteDifferences) {
  int checked = 0;
  for (const OpCase& example : op_cases()) {
    if (!example.differentiable || is_large(example)) continue;
    const std::vector<Tensor> found = gradients(example);
    for (size_t input = 0; input < found.size(); ++input) {
      ASSERT_EQ(found[input].shape(), example.inputs[input].shape()) << example.name;
      // The steepest element is among those tried, since most of a maximum's gradient is zero.
      int64_t steepest = 0;
      for (int64_t i = 0; i < found[input].size(); ++i) {
        if (std::abs(found[input].at(i)) > std::abs(found[input].at(steepest))) steepest = i;
      }
      const double tolerance = 5e-3 * (1 + std::abs(found[input].at(steepest)));
      for (const int64_t element : {steepest, found[input].size() / 3, found[input].size() - 1}) {
        EXPECT_NEAR(found[input].at(element), finite_difference(example, input, element), tolerance)
            << example.name << ", input " << input << ", element " << element;
      }
    }
    ++checked;
  }
  EXPECT_GT(checked, 150);
}

}  // namespace
}  // namespace ortrain::testing
