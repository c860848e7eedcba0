#include "compiler/program/schedule.h"

#include <algorithm>
#include <utility>

#include "compiler/program/ordering.h"

namespace ortrain {

void schedule(Program& program) {
  const int length = static_cast<int>(program.instructions.size());
  VectorClocks clocks(program);
  AccessHistory history(program);
  for (int step = 0; step < 2 * length; ++step) {
    Instruction& instruction = program.instructions[step % length];
    const int run_start = step < length ? 0 : length;
    clocks.begin(step);
    for (int earlier : instruction.waits) clocks.wait(step, run_start + earlier);

    std::vector<int> conflicts;
    for_each_span(std::as_const(instruction), [&](const Span& span, Access kind) {
      history.access(step, span, kind, [&](const AccessHistory::Segment& segment) {
        if (segment.writer >= 0) conflicts.push_back(segment.writer);
        if (kind != Access::read) conflicts.insert(conflicts.end(), segment.readers.begin(), segment.readers.end());
      });
    });
    // The latest first: waiting for it often makes the others needless.
    std::ranges::sort(conflicts, std::greater());
    for (int earlier : conflicts) {
      if (clocks.follows(step, earlier)) continue;
      clocks.wait(step, earlier);
      (earlier >= run_start ? instruction.waits : instruction.waits_for_previous_run).push_back(earlier % length);
    }
  }
}

}  // namespace ortrain
