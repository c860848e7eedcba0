// Convolutions by cuDNN's backend API, which also plans for a GPU that is only described.
#pragma once

#include <optional>

#include "backends/cuda/stream.h"

namespace ortrain::cuda {

std::shared_ptr<cudnnContext> make_cudnn_handle(const Gpu& gpu, cudaStream_t stream);

// Tensors are packed and channels-last, with two or three spatial axes. Groups follow from the weight's channels.
struct ConvolutionProblem {
  enum class Pass { forward, input_gradient, weight_gradient };

  Pass pass = Pass::forward;
  DType dtype = DType::f32;
  Shape dense;
  Shape strided;
  Shape weight;
  Shape stride;
  Shape dilation;
  Shape pad_before;
  Shape pad_after;
  bool accumulate = false;  // Adds to what the result holds.
  int64_t alignment = kOperandAlignment;

  std::string to_string() const;
};

// One of cuDNN's descriptors, which keeps alive those that it refers to.
using Descriptor = std::shared_ptr<void>;

struct ConvolutionPlan {
  Descriptor descriptor;
  int64_t engine = 0;
  bool tensor_cores = false;
  int64_t workspace_bytes = 0;
  std::string knobs;   // The engine's settings.
  int64_t splits = 1;  // The parts in which it takes each sum, where a knob tells.

  // Engine 0 takes any problem, and is many times slower than those made for it.
  bool is_generic() const { return engine == 0; }

  void execute(CudaStream& stream, const void* dense, const void* weight, const void* strided, void* workspace) const;
};

// An engine with its settings, as cuDNN's heuristics offer it.
struct EngineCandidate {
  Descriptor configuration;
  int64_t engine = 0;
  bool tensor_cores = false;
  bool deterministic = true;
  bool narrows_inputs = false;
  bool narrows_sums = false;
  bool transforms = false;  // Winograd or FFT.
  bool compiled_at_run_time = false;
};

// Which GPU is meant: a handle, or for one that is not there a description.
struct CudnnTarget {
  cudnnContext* handle = nullptr;
  Descriptor description;
};

Descriptor describe_to_cudnn(const Gpu& gpu);
// Best first. The fallbacks are slow, and seldom refuse a problem.
std::vector<EngineCandidate> list_engines(const CudnnTarget& target, const ConvolutionProblem& problem, bool fallbacks);
// None if the engine turns out not to take the problem.
std::optional<ConvolutionPlan> make_plan(const CudnnTarget& target, const EngineCandidate& candidate);

}  // namespace ortrain::cuda
