// Measured or predicted times of a program's instructions.
#pragma once

#include <memory>
#include <vector>

namespace ortrain {

struct Program;

// When each instruction of a program began and ended, in seconds from the start of the run.
struct Timing {
  double begin = 0;
  double end = 0;
};

struct Timeline {
  std::shared_ptr<const Program> program;
  std::vector<Timing> timings;
};

}  // namespace ortrain
