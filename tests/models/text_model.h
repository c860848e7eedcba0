// Models written in ONNX's text syntax, and run on the primitives' reference implementation.
#pragma once

#include "models/model.h"
#include "tests/support/support.h"

namespace ortrain::testing {

struct ModelText {
  // As in "(float[N,1,4,4] x) => (float[N,1,4,4] y) { y = Relu(x) }". Functions of the domain "local" may follow.
  std::string graph;
  // Initializers, besides those in the text.
  NamedTensors weights;
  int opset = 18;
  std::string producer = "test";
};

void write_model(const std::filesystem::path& file, const ModelText& model);
Model load(const ModelText& model, const LoadOptions& options = {});
// Whether ONNX's own checker and shape inference accept the file.
bool is_valid_onnx(const std::filesystem::path& file);

struct Evaluation {
  std::vector<Tensor> outputs;  // In the user's layout.
  NamedTensors assigned;
};

// Inputs are in the user's layout.
Evaluation evaluate(const Model& model, const NamedTensors& variables, const std::vector<Tensor>& inputs,
                    Mode mode = {});
// The first output of a model whose variables have not been taken.
Tensor predict(Model model, const Tensor& input);

Tensor counting(const Shape& shape);  // 0, 1, 2, ...
// How many nodes that the outputs need have ops of that name.
int count_ops(BoundModel bound, const std::string& name);
std::vector<std::string> trainable_names(const Model& model);

}  // namespace ortrain::testing
