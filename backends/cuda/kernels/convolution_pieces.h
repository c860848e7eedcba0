// Cuts a convolution into calls that cuDNN runs well: packed tensors of one type, with whole packets of channels and
// fewer than 2^31 elements. What is not in that form already is staged in the workspace, a piece at a time.
#pragma once

#include "backends/cuda/engine_choice.h"
#include "ops/window.h"

namespace ortrain::cuda {

// One side of the window, as the kernel's operands hold it.
struct ConvolutionSide {
  Region held;  // Samples and spatial axes, like every region here.
  int64_t channels = 0;
  // Whether it is one tensor of cuDNN's type, to which nothing has to be done on the way.
  bool plain = false;
};

struct ConvolutionTask {
  ConvolutionProblem::Pass pass = ConvolutionProblem::Pass::forward;
  DType dtype = DType::f32;
  Window window;
  int64_t groups = 1;
  ConvolutionSide dense;
  ConvolutionSide strided;
  bool accumulate = false;  // Into a result that is not staged.

  // Channels as cuDNN sees them: tensor cores want multiples of 16 bytes.
  int64_t padded(const ConvolutionSide& side) const;
  bool can_skip_staging(const ConvolutionSide& side) const { return side.plain && padded(side) == side.channels; }
  Shape padded_weight() const;
};

// Of one side, what one call sees. It may reach outside what is held, where it is zero.
struct PieceSide {
  Region region;
  int64_t staged_bytes = 0;  // 0 if cuDNN works on the operand itself,
  int64_t first = 0;         // from this element on.
};

struct ConvolutionPiece {
  PieceSide dense;
  PieceSide strided;
  ConvolutionPlan plan;
};

// The areas of the workspace serve each piece in turn.
struct ConvolutionPieces {
  std::vector<ConvolutionPiece> pieces;
  int64_t dense_bytes = 0;
  int64_t strided_bytes = 0;
  int64_t engine_bytes = 0;

  int64_t workspace_bytes() const { return dense_bytes + strided_bytes + engine_bytes; }
  std::string method() const;
};

// The pieces tile the result; for the weight's gradient, the strided side.
ConvolutionPieces cut_convolution(const ConvolutionTask& task, int64_t workspace_limit, EngineChooser& engines);

}  // namespace ortrain::cuda
