// How a program's inputs pass through host memory. Each device has a ring of slots: one is filled from the feed while
// another is copied to the device.
#pragma once

#include "compiler/program/program.h"

namespace ortrain {

inline constexpr int kInputSlots = 2;

// A contiguous part of what a ReadInput wants.
struct InputPart {
  int instruction = 0;
  Region region;
  Span target;
  int64_t slot_offset = 0;
};

// A run's input is one fill of a slot if that is small beside the device's arena. A vast one takes many.
struct InputFills {
  std::vector<std::vector<InputPart>> fills;
  int64_t slot_bytes = 0;
};

// By device. Until the program has arenas, slots are of the least size.
std::vector<InputFills> input_fills(const Program& program);

// The instruction before which the host makes sure that every process has read all of a run's input: the first, unless
// the input takes several fills or loops read it. None before it writes a variable, so a run whose input fails can be
// given up.
int commit_point(const Program& program, const std::vector<InputFills>& inputs);

// Contiguous slabs of at most `most_elements`, in their order in memory.
std::vector<Region> slabs_of(const Region& region, int64_t most_elements);

}  // namespace ortrain
