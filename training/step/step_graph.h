// The graphs of one step: a model at one size, with its loss, metrics and optimiser.
#pragma once

#include "training/step/metrics.h"
#include "training/step/optimizer.h"
#include "training/step/prediction.h"

namespace ortrain {

inline constexpr const char* kTargetInput = "ortrain/target";
inline constexpr const char* kCountedInput = "ortrain/counted";
inline constexpr const char* kWeightsInput = "ortrain/weights";
inline constexpr const char* kLossScaleInput = "ortrain/loss_scale";
inline constexpr const char* kPredictionOutput = "prediction";
inline constexpr const char* kGradientOutput = "gradient";

struct Objective {
  Loss loss;
  // Deep supervision: the loss is also taken on further outputs, against the target at their sizes. None: the first
  // output alone.
  std::vector<double> output_weights;
};

struct BatchShape {
  std::vector<Shape> inputs;
  std::optional<Shape> target;
  bool has_counted = false;  // Whether some positions of the target do not count.
  bool has_weights = false;
  // For evaluation. If not empty, this part of the output is stretched to the target's size.
  Region kept;

  bool operator==(const BatchShape&) const = default;
};

Graph training_graph(const Model& model, const BatchShape& shape, const Objective& objective, Mode mode,
                     const OptimizerOptions& optimizer, bool scale_loss);
Graph evaluation_graph(const Model& model, const BatchShape& shape, const Objective& objective,
                       const Mixture& mixture = {}, Detail detail = Detail::sums);
// The same for an output that is at hand already, as the input kPredictionOutput.
Graph scoring_graph(const Port& port, Head head, const BatchShape& shape, const Objective& objective, Detail detail);
// The loss, or with no target the model's scalar output, and its gradient by the first input times the loss scale.
Graph input_gradient_graph(const Model& model, const BatchShape& shape, const Objective& objective);

struct InferenceShape {
  std::vector<Shape> inputs;
  // If not empty, the output is cropped to `kept` and then stretched to this extent.
  Shape stretch_to;
  Region kept;

  bool operator==(const InferenceShape&) const = default;
};

// With `probabilities_of`, the loss that the model has learnt, the graph gives probabilities and not the output itself.
Graph inference_graph(const Model& model, const InferenceShape& shape, const std::optional<Loss>& probabilities_of = {},
                      const Mixture& mixture = {});

}  // namespace ortrain
