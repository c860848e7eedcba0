// Whether an engine of cuDNN computes a convolution as its definition says. Releases have had engines that were
// silently wrong, and only for large tensors, so each is tried at the very size at which it will run.
#pragma once

#include <map>

#include "backends/cuda/cudnn.h"

namespace ortrain::cuda {

struct EngineChoice {
  ConvolutionProblem problem;
  ConvolutionPlan plan;
};

// Verdicts are kept in the user's cache, for each kind of GPU, driver and library.
class EngineVerdicts {
 public:
  bool is_barred(const std::string& fingerprint, const ConvolutionProblem& problem, int64_t engine);
  // Runs the trial unless there is a verdict, or the GPU has no room for it. False if the engine is barred.
  bool passes(const std::string& fingerprint, const EngineChoice& choice, CudaStream& stream);
  // In this process so far.
  int64_t bars() const { return bars_; }

 private:
  std::string& verdict(const std::string& key);

  std::map<std::string, std::string> verdicts_;
  int64_t bars_ = 0;
};

// Whether the current GPU has room for the operands, a workspace and the engine's code beside what it holds.
bool has_room_for(const ConvolutionProblem& problem, int64_t workspace_bytes);

}  // namespace ortrain::cuda
