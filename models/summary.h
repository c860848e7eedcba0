// What `ortrain inspect` tells about a model.
#pragma once

#include "models/model.h"

namespace ortrain {

// A node of the user's graph that works on activations. Shapes here are in the user's layout.
struct LayerSummary {
  std::string name;
  std::string type;
  Shape output;
  int64_t parameters = 0;  // A shared tensor counts for its first layer.
  double flops = 0;
};

struct TensorSummary {
  std::string name;
  Shape shape;
  bool trains = false;
  std::string reason;  // "weight of a Conv", "moving statistic", "frozen by 'encoder.*'"
};

struct PortSummary {
  std::string name;
  std::string layout;  // "NCHW", "NHWC", "NCDHW", ...; empty for what is no image.
  Shape declared;      // With kFreeExtent.
  Shape shape;         // At the size of the summary.
  std::string head;    // "sigmoid", "softmax", "log-softmax" or empty.
};

struct Summary {
  std::string producer;
  int64_t opset = 0;
  std::vector<PortSummary> inputs;
  std::vector<PortSummary> outputs;
  std::vector<LayerSummary> layers;
  std::vector<TensorSummary> tensors;  // Every floating-point initializer.
  int64_t parameters = 0;
  int64_t trainable_parameters = 0;
  double flops = 0;  // Of one forward pass.
  std::vector<SizeRule> size_rules;
  // For each spatial axis, how many input pixels one output pixel depends on; kFreeExtent for all of them.
  Shape receptive_field;
  std::vector<std::string> notes;
};

// By default at the size of the model's example.
Summary summarize(const Model& model, int64_t batch = 1, const Shape& size = {});
std::string to_string(const Summary& summary);
std::string to_string(const SizeRule& rule);  // "multiples of 16", "188 + 16k", "224 only"

// The supported ONNX operators as a Markdown page: docs/operators.md.
std::string operator_table();

// Whether each pixel of the output depends on the whole image, as with instance normalisation, at any size.
bool has_image_wide_statistics(const Model& model);

}  // namespace ortrain
