// What the host does to run a program once. The issuer follows it, and the cost model charges for it.
#pragma once

#include "compiler/program/input_fills.h"

namespace ortrain {

// Instructions of one stream that need events only before the first and after the last: a stretch of launches and
// copies, some outputs, or any one other instruction.
struct Dispatch {
  int stream = 0;
  std::vector<int> instructions;
  // As an instruction's, but they name dispatches.
  std::vector<int> waits;
  std::vector<int> waits_for_previous_run;
  bool is_awaited = false;
  bool is_replayed = false;  // From the second run on.

  int device() const { return stream / kLaneCount; }
};

struct Itinerary {
  // In the order of their first instructions, so the members of a collective stand together.
  std::vector<Dispatch> dispatches;
  int commit = 0;  // The dispatch at the commit_point().
  // A run has ended when these have: the last dispatches of the others are waited for.
  std::vector<int> ending_streams;
  std::vector<InputFills> inputs;  // By device.
};

// Of a program that has been scheduled.
Itinerary make_itinerary(const Program& program);

// The first instruction that changes a variable, or else the program's length.
int first_variable_write(const Program& program);

// Whether the instruction is a launch or a copy on the compute stream, which are what stretches are made of.
bool is_own_work(const Instruction& instruction);

// What the host asks of one device in a run, once that is warm. Waiting for the device is not counted.
struct HostCalls {
  int64_t launches = 0;  // Also copies and host code.
  int64_t replays = 0;
  int64_t collectives = 0;  // One for each tensor or message.
  int64_t events = 0;       // Records and waits.

  int64_t total() const { return launches + replays + collectives + events; }
};

std::vector<HostCalls> count_host_calls(const Program& program, const Itinerary& itinerary);

}  // namespace ortrain
