// How a job predicts with its model: whole or by windows, alone or in a mixture, and on which inputs.
#pragma once

#include "jobs/engine.h"

namespace ortrain {

class Usage {
 public:
  // Opens the further models of an ensemble. Throws an Error if they do not go with the first.
  Usage(const Recipe& recipe, Engine& engine);

  const Mixture& mixture() const { return mixture_; }
  // The window to slide over an image of that extent, or nothing if it is taken whole. With `covers`, an
  // unpadded model is to predict its rim too.
  std::optional<Frame> window_for(const Shape& extent, bool covers) const;
  std::string why_windows() const;

  bool checks_range() const { return range_.has_value(); }
  // Throws an Error if the values, as they are fed, lie far from those that the model was trained on.
  void require_in_range(const data::Moments& values, const std::string& name) const;

 private:
  const SizeRules& sizes_;
  Mixture mixture_;
  std::optional<Frame> window_;
  bool follows_training_ = false;
  std::optional<std::pair<float, float>> range_;
};

// The loss that the card names, with its task.
Loss learnt_loss(const ModelCard& card);

}  // namespace ortrain
