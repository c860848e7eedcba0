// Which of cuDNN's engines runs a convolution.
#pragma once

#include <map>

#include "backends/cuda/cudnn.h"

namespace ortrain::cuda {

// No engine gets more by choice: the fast ones need about a MiB, and those that want gigabytes copy their operands.
inline constexpr int64_t kMostEngineWorkspace = int64_t{256} << 20;

// For one GPU. It remembers the candidates for every problem.
class EngineChooser {
 public:
  EngineChooser(std::shared_ptr<Devices> devices, int device, const BackendOptions& options);

  // The best plan within the limit, or else the smallest of the good ones: the limit never costs the tensor cores.
  ConvolutionPlan choose(const ConvolutionProblem& problem, int64_t workspace_limit);

 private:
  // Plans are made only when they are looked at, since that is the slow part.
  struct Shortlist {
    std::vector<ConvolutionPlan> plans;
    std::vector<EngineCandidate> untried;  // The best last.
  };

  bool allows(const EngineCandidate& candidate, DType dtype) const;
  int demerits(const EngineCandidate& candidate, bool is_grouped) const;
  bool plan_another(Shortlist& list) const;
  Shortlist shortlist(const ConvolutionProblem& problem) const;
  void tune(const ConvolutionProblem& problem, Shortlist& list);
  std::vector<int> rank_by_time(const ConvolutionProblem& problem, const std::vector<ConvolutionPlan>& plans);

  std::shared_ptr<Devices> devices_;
  int device_;
  const Gpu& gpu_;
  BackendOptions options_;
  std::unique_ptr<CudaStream> stream_;  // Null for a described GPU.
  CudnnTarget target_;
  std::map<std::string, Shortlist> known_;
};

}  // namespace ortrain::cuda
