// The backward pass and the update, as nodes of the step's graph.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/arithmetic.h"
#include "runtime/graph.h"

namespace ortrain {

// L-BFGS is only for descending on an input.
enum class OptimizerKind { adam, adamw, sgd, lbfgs };

// The weights whose names fit the glob learn at the rate times the factor.
struct RateScale {
  std::string glob;
  double factor = 1;
};

// The rules and defaults are PyTorch's.
struct OptimizerOptions {
  OptimizerKind kind = OptimizerKind::adam;
  double momentum = 0;  // For SGD.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  std::optional<double> weight_decay;  // By default 0.01 for AdamW, else none.
  double clip_norm = 0;                // The most that all gradients together may measure; 0 for no limit.
  int64_t accumulate = 1;              // Batches a step.
  bool nesterov = false;
  bool decays_biases = true;           // And the scales of normalisations.
  std::vector<RateScale> rate_scales;  // Of those that fit a weight, the last counts.
  double average_decay = 0;            // Of the weights' moving average; 0 for none.
  bool by_size = false;                // Accumulated batches weigh by their share alone.
};

void validate(const OptimizerOptions& options);
UpdateRule rule_of(const OptimizerOptions& options);

// The end of the names of the variables in which gradients accumulate. Between steps they mean nothing.
inline constexpr const char* kGradientSumSlot = "gradient_sum";

// The end of the name of a weight's moving average less the weight itself, which so begins as zeros.
inline constexpr const char* kAverageSlot = "average_offset";

// What the host tells the optimiser at each run.
struct OptimizerControls {
  double learning_rate = 0;
  double share = 1;  // The batch's part of its step's positions.
  bool begins_step = true;
  bool ends_step = true;

  // The values of the inputs that add_optimizer() makes.
  NamedTensors inputs() const;
};

// Differentiates the scalar `loss` and assigns each of `weights`, which are variables, its next value. All state is in
// variables that start as zeros. With `scale_loss`, as fp16 needs, the loss is multiplied by a power of two that halves
// whenever the gradients overflow, which skips the step, and doubles after a long stretch without.
// Accumulated batches weigh by their share times `mass`, a scalar. Gives the number of weights that the loss depends
// on.
size_t add_optimizer(Graph& graph, ValueId loss, const std::vector<ValueId>& weights, const OptimizerOptions& options,
                     bool scale_loss, ValueId mass = kNoValue);

}  // namespace ortrain
