// The interpreter of element-wise expressions.
#pragma once

#include "backends/cuda/device/columns.h"
#include "ops/expression.h"

namespace ortrain::cuda {

// A Term whose values live in slots, which later terms use again.
struct FormulaStep {
  Opcode opcode = Opcode::constant;
  unsigned char slot = 0;
  unsigned char operands[3] = {};  // For Opcode::input, the first is the input's number.
  double immediate = 0;
};

// A formula in float with at most this many slots runs on whole packets; any other, on single doubles. More would pass
// the 1 KiB of stack that the driver sets aside for each thread, and make it take device memory behind our back.
inline constexpr int kPacketSlots = 24;

struct Formula {
  bool in_packets = true;
  int rank = 0;
  int64_t extents[kMaxRank] = {};
  int step_count = 0;
  FormulaStep steps[kMaxTerms];
  Array inputs[kMaxExpressionInputs];
  int64_t strides[kMaxExpressionInputs][kMaxRank] = {};  // The last is 0 or 1.
  int output_count = 0;
  Array outputs[kMaxExpressionResults];
  int output_slots[kMaxExpressionResults] = {};
};

void enqueue(const Formula& formula, cudaStream_t stream);

// The formula's results are summed, and not stored. Its last axis is the channels, of which a thread takes one.
struct SummedFormula {
  Formula formula;
  Columns shape;
  SliceSums sums;
};

void enqueue(const SummedFormula& summed, cudaStream_t stream);

}  // namespace ortrain::cuda
