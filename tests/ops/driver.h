// Runs op cases on any back end. Every buffer has guard bytes on both sides, and all that a kernel must not rely on
// starts as NaN. Failures are reported to GoogleTest.
#pragma once

#include "runtime/backend.h"
#include "tests/ops/cases.h"

namespace ortrain::testing {

struct RunOptions {
  // Gives each output the memory of the first input that the op says it may overwrite.
  bool in_place = false;
  // What the outputs hold beforehand, for ops that write only some of them.
  std::vector<Tensor> initial_outputs;
};

// Runs on device 0, twice: the second launch finds the kept memory filled, and must give the same bits.
// Each input is the whole tensor, or, unless it has bands, just the region that the request names.
std::vector<Tensor> run_kernel(Backend& backend, const KernelRequest& request, const std::vector<Tensor>& inputs,
                               const RunOptions& options = {});

KernelRequest request_whole(const OpCase& example);

// Tolerances are on the relative error in the L2 norm.
// The whole op: plainly, then in place with unchanging inputs, then with no workspace to spare.
void expect_matches_reference(Backend& backend, const OpCase& example, double tolerance);
// Cuts the domain into random parts, several times over, and combines their results. Once, inputs come in bands
// where the back end takes that.
void expect_parts_match_whole(Backend& backend, const OpCase& example, double tolerance);

}  // namespace ortrain::testing
