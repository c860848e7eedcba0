// From a model's outputs to what it predicts: alone, or as a mean over mirrorings and further models.
#pragma once

#include "training/step/embed.h"
#include "training/step/loss.h"

namespace ortrain {

// A scalar or a vector is taken as samples of one channel.
ValueId with_class_axis(Graph& graph, ValueId x);
// `loss` is what the model learns or has learnt.
Prediction prediction_of(Graph& graph, const BoundOutput& output, const Loss& loss);
// An output of which only the values are at hand, as after blending or stretching.
BoundOutput output_of(Graph& graph, ValueId values, Head head);

struct Mixture {
  bool mirrors = false;
  std::vector<std::shared_ptr<const FixedModel>> members;  // Beside the model itself.

  bool is_plain() const { return !mirrors && members.empty(); }
};

// The model for inference. With `probabilities_of`, its first output is replaced by its probabilities. A mixture gives
// their mean, or without that the mean of the outputs themselves, and no further outputs.
BoundModel bind_mixed(const Model& model, const std::vector<Shape>& shapes, const Mixture& mixture,
                      const std::optional<Loss>& probabilities_of);

// Of [N, spatial..., C]. With no `kept`, all of it is stretched.
enum class Stretch { nearest, linear };
ValueId stretched(Graph& graph, ValueId x, const Shape& extent, Stretch how, const Region& kept = {});

}  // namespace ortrain
