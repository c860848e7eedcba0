// Training steps of U-Nets, for any back end.
#pragma once

#include "executor/session.h"
#include "models/unet.h"
#include "training/step/optimizer.h"

namespace ortrain::testing {

struct StepResult {
  double loss = 0;
  NamedTensors changes;  // Of the weights.
};

class UNetStep {
 public:
  UNetStep(const UNetOptions& net, int64_t batch, const Shape& size, const std::string& loss = "bce+dice",
           OptimizerKind optimizer = OptimizerKind::sgd);

  const Graph& graph() const { return graph_; }
  const NamedTensors& variables() const { return variables_; }
  // Random, and the same at every call.
  NamedTensors inputs() const;
  // Two steps, so that the second meets whatever the first has left, and is replayed.
  StepResult run(Backend& backend, const Plan& plan) const;

 private:
  Graph graph_;
  std::string image_name_;
  NamedTensors variables_;
};

}  // namespace ortrain::testing
