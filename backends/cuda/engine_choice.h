// Which of cuDNN's engines runs a convolution.
#pragma once

#include <map>
#include <utility>

#include "backends/cuda/engine_trial.h"

namespace ortrain::cuda {

// No engine gets more by choice: the fast ones need about a MiB, and those that want gigabytes copy their operands.
inline constexpr int64_t kMostEngineWorkspace = int64_t{256} << 20;

// For one GPU. It remembers the candidates for every problem.
class EngineChooser {
 public:
  EngineChooser(std::shared_ptr<Devices> devices, int device, const BackendOptions& options, EngineVerdicts& verdicts);

  // The best plan within the limit, or else the smallest of the good ones: the limit never costs the tensor cores,
  // and only as a last resort does it lead to the generic engine.
  ConvolutionPlan choose(const ConvolutionProblem& problem, int64_t workspace_limit, bool is_last_resort);

  // Recipes tell which of the plans they have kept, and the back end takes the list for the kernel's trial.
  void note_kept(EngineChoice choice) { kept_.push_back(std::move(choice)); }
  std::vector<EngineChoice> take_kept() { return std::exchange(kept_, {}); }
  // Tries those that have no verdict yet. False if one is barred.
  bool pass(const std::vector<EngineChoice>& choices);

 private:
  // Plans are made only when they are looked at, since that is the slow part.
  struct Shortlist {
    std::vector<ConvolutionPlan> plans;
    std::vector<EngineCandidate> untried;         // The best last.
    std::vector<ConvolutionPlan> rounding_parts;  // Taken only if there is nothing else.
    bool is_cut_short = false;                    // Only the best is kept, until a limit rules it out.
  };

  bool allows(const EngineCandidate& candidate, const ConvolutionProblem& problem) const;
  int demerits(const EngineCandidate& candidate, bool is_grouped) const;
  bool plan_another(const ConvolutionProblem& problem, Shortlist& list) const;
  Shortlist shortlist(const ConvolutionProblem& problem) const;
  void tune(const ConvolutionProblem& problem, Shortlist& list);
  std::vector<int> rank_by_time(const ConvolutionProblem& problem, const std::vector<ConvolutionPlan>& plans);

  std::shared_ptr<Devices> devices_;
  int device_;
  const Gpu& gpu_;
  BackendOptions options_;
  EngineVerdicts& verdicts_;
  std::string fingerprint_;
  std::unique_ptr<CudaStream> stream_;  // Null for a described GPU.
  CudnnTarget target_;
  std::map<std::string, Shortlist> known_;
  int64_t bars_heeded_ = 0;
  std::vector<EngineChoice> kept_;
};

}  // namespace ortrain::cuda
