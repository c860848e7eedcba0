#include "models/repair/export_notes.h"

#include <algorithm>

#include "models/repair/repairs.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

constexpr const char* kWithoutBatchNorm =
    "The model predicts the same, and fine-tunes at a low learning rate, but nothing normalises its activations, so "
    "training from scratch is slower and may diverge.";

bool mentions(const std::string& name, const char* part) { return name.find(part) != std::string::npos; }

int64_t count_nodes(const OnnxModel& model, const std::function<bool(const OnnxNode&)>& is_wanted) {
  return std::ranges::count_if(model.graph.nodes, is_wanted);
}

// The older exporter gives the new weights made-up names. In the dynamo exporter they lose their tag, and the
// convolution takes over the name of the BatchNorm's result.
bool folded_by_pytorch(const OnnxNode& node) {
  return node.type == "Conv" && !node.outputs.empty() &&
         (node.input(1).starts_with("onnx::Conv_") || node.outputs[0].starts_with("getitem"));
}

void note_pytorch(const OnnxModel& model, std::vector<std::string>& notes) {
  const int64_t folded = count_nodes(model, folded_by_pytorch);
  if (folded == 0) return;
  notes.push_back(
      text("The exporter folded BatchNorm into {} convolutions, and removed any dropout. {} To keep both, export with\n"
           "  torch.onnx.export(model, x, \"model.onnx\", dynamo=False, training=torch.onnx.TrainingMode.TRAINING, "
           "do_constant_folding=False)",
           folded, kWithoutBatchNorm));
}

void note_keras(const OnnxModel& model, std::vector<std::string>& notes) {
  const int64_t folded = count_nodes(model, [](const OnnxNode& node) {
    return (node.type == "Mul" && mentions(node.name, "batchnorm") && mentions(node.name, "batch_norm")) ||
           (node.type == "Conv" && mentions(node.input(1), "fused_bn"));
  });
  if (folded > 0) {
    notes.push_back(
        text("The exporter turned {} BatchNorm layers into a plain scale and offset. {} To keep them, export with\n"
             "  python models/export/from_keras.py model.keras model.onnx",
             folded, kWithoutBatchNorm));
  }
  if (const int64_t missing = count_missing_biases(model.graph); missing > 0) {
    notes.push_back(
        text("{} convolutions have no bias. tf2onnx drops biases that are zero, as those of a fresh model "
             "are: --restore-biases puts them back.",
             missing));
  }
  if (count_nodes(
          model, [](const OnnxNode& node) { return node.type == "BatchNormalization" && !node.has("momentum"); }) > 0) {
    notes.emplace_back(
        "tf2onnx omits BatchNorm's momentum, so ONNX's default of 0.9 applies. Keras's default is "
        "--bn-momentum 0.99.");
  }
}

}  // namespace

std::vector<std::string> export_notes(const OnnxModel& model) {
  std::vector<std::string> notes;
  if (model.producer == "pytorch") note_pytorch(model, notes);
  if (model.producer == "tf2onnx") note_keras(model, notes);
  return notes;
}

}  // namespace ortrain
