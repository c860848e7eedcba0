#include "tests/models/text_model.h"

#include <onnx/checker.h>
#include <onnx/defs/parser.h>

#include <algorithm>
#include <iostream>
#include <numeric>

#include "runtime/atomic_file.h"
#include "runtime/error.h"
#include "tests/ops/reference.h"

namespace ortrain::testing {

void write_model(const std::filesystem::path& file, const ModelText& model) {
  const std::string source =
      text(R"(<ir_version: 9, producer_name: "{}", opset_import: ["" : {}, "local" : 1]> graph {})", model.producer,
           model.opset, model.graph);
  onnx::ModelProto proto;
  const auto status = onnx::OnnxParser::Parse(proto, source.c_str());
  check(status.IsOK(), "{}", status.ErrorMessage());
  for (const auto& [name, tensor] : model.weights) {
    onnx::TensorProto& initializer = *proto.mutable_graph()->add_initializer();
    initializer.set_name(name);
    initializer.set_data_type(tensor.dtype() == DType::f16 ? onnx::TensorProto::FLOAT16 : onnx::TensorProto::FLOAT);
    initializer.mutable_dims()->Assign(tensor.shape().begin(), tensor.shape().end());
    initializer.set_raw_data(reinterpret_cast<const char*>(tensor.data()), tensor.bytes());
  }
  write_file(file, proto.SerializeAsString());
}

Model load(const ModelText& model, const LoadOptions& options) {
  const ScratchFolder folder;
  write_model(folder / "model.onnx", model);
  return Model(folder / "model.onnx", options);
}

bool is_valid_onnx(const std::filesystem::path& file) {
  try {
    onnx::checker::check_model(file.string(), /*full_check=*/true);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return false;
  }
  return true;
}

Evaluation evaluate(const Model& model, const NamedTensors& variables, const std::vector<Tensor>& inputs, Mode mode) {
  NamedTensors given = variables;
  given[kDropoutKey] = Tensor::filled({}, 7, DType::i64);
  std::vector<Shape> shapes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Port& port = model.inputs()[i];
    given[port.name] = inputs[i].transposed(port.to_ours);
    shapes.push_back(given[port.name].shape());
  }
  const BoundModel bound = model.bind(shapes, mode);
  const std::vector<Tensor> values = evaluate_reference(bound.graph, given);
  Evaluation result;
  for (size_t i = 0; i < bound.outputs.size(); ++i) {
    result.outputs.push_back(
        values[bound.outputs[i].value].transposed(model.outputs()[i].to_users()).converted(DType::f32));
  }
  for (const Assignment& assignment : bound.graph.assignments) {
    result.assigned[bound.graph.values[assignment.variable].name] = values[assignment.value];
  }
  return result;
}

Tensor predict(Model model, const Tensor& input) {
  const NamedTensors variables = model.take_variables();
  return evaluate(model, variables, {input}).outputs.front();
}

Tensor counting(const Shape& shape) {
  Tensor tensor(shape);
  std::iota(tensor.floats().begin(), tensor.floats().end(), 0.0F);
  return tensor;
}

int count_ops(BoundModel bound, const std::string& name) {
  for (const BoundOutput& output : bound.outputs) bound.graph.outputs.push_back({output.name, output.value});
  remove_dead_nodes(bound.graph);
  return static_cast<int>(
      std::ranges::count_if(bound.graph.nodes, [&](const Node& node) { return node.op->name() == name; }));
}

std::vector<std::string> trainable_names(const Model& model) {
  const BoundModel bound = model.bind(model.input_shapes(1, model.inputs().front().example_size()));
  std::vector<std::string> names;
  for (const ValueId id : bound.trainable) names.push_back(bound.graph.values[id].name);
  return names;
}

}  // namespace ortrain::testing
