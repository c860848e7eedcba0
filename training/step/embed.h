// One graph as a part of another.
#pragma once

#include "models/model.h"

namespace ortrain {

// Copies the nodes of `part` that its first output needs, and gives that output. `inputs` take the place of the part's
// own. Its variables become constants with the given values or, without those, the host's variables of their names.
BoundOutput embed(Graph& host, BoundModel part, const std::vector<ValueId>& inputs,
                  const NamedTensors* constants = nullptr);

// A model whose weights never change: a member of an ensemble, or a loss.
struct FixedModel {
  explicit FixedModel(Model opened) : model(std::move(opened)), weights(model.take_variables()) {}

  BoundOutput add_to(Graph& graph, const std::vector<ValueId>& inputs) const;

  Model model;
  NamedTensors weights;
};

}  // namespace ortrain
