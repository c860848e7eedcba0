#include "compiler/program/itinerary.h"

#include <algorithm>
#include <map>
#include <set>

#include "compiler/program/loop.h"

namespace ortrain {
namespace {

// A recording takes a few KiB of the device's memory for each launch, outside the arena.
constexpr int64_t kMostReplayedLaunches = 10000;

int64_t launches_of(const Program& program, const Dispatch& stretch) {
  int64_t launches = 0;
  for (int index : stretch.instructions) {
    const auto* launch = program.instructions[index].as<Launch>();
    launches += launch != nullptr ? launch->kernel->launches() : 1;
  }
  return launches;
}

// Outputs that stand together are handed over by one call.
std::vector<Dispatch> single_dispatches(const Program& program) {
  std::vector<Dispatch> dispatches;
  std::vector<int> dispatch_of;
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    const Instruction& instruction = program.instructions[index];
    const bool joins = index > 0 && instruction.as<WriteOutput>() != nullptr &&
                       program.instructions[index - 1].as<WriteOutput>() != nullptr &&
                       dispatches.back().stream == instruction.stream();
    if (!joins) dispatches.push_back({instruction.stream()});
    dispatches.back().instructions.push_back(index);
    dispatch_of.push_back(static_cast<int>(dispatches.size()) - 1);
  }
  for (size_t index = 0; index < dispatch_of.size(); ++index) {
    const Instruction& instruction = program.instructions[index];
    Dispatch& dispatch = dispatches[dispatch_of[index]];
    for (int other : instruction.waits) dispatch.waits.push_back(dispatch_of[other]);
    for (int other : instruction.waits_for_previous_run) dispatch.waits_for_previous_run.push_back(dispatch_of[other]);
  }
  return dispatches;
}

// A stream need not wait for another's dispatch if it has waited for that one or a later one.
void drop_needless_waits(std::vector<Dispatch>& dispatches) {
  const int count = static_cast<int>(dispatches.size());
  std::map<std::pair<int, int>, int> latest;  // By the two streams, counted from 1 at the start of the run before.
  for (Dispatch& dispatch : dispatches) {
    for (std::vector<int>* waits : {&dispatch.waits, &dispatch.waits_for_previous_run}) {
      const int first = waits == &dispatch.waits ? count + 1 : 1;
      std::ranges::sort(*waits, std::greater());
      std::vector<int> needed;
      for (int other : *waits) {
        int& known = latest[{dispatch.stream, dispatches[other].stream}];
        if (first + other <= known) continue;
        known = first + other;
        needed.push_back(other);
        dispatches[other].is_awaited = true;
      }
      *waits = std::move(needed);
    }
  }
}

// No stretch reaches across the instruction `commit`.
std::vector<Dispatch> joined_into_stretches(const Program& program, std::vector<Dispatch> singles, int commit) {
  std::vector<Dispatch> dispatches;
  std::vector<int> new_number;
  std::vector<int> open(program.stream_count(), -1);
  for (Dispatch& single : singles) {
    const int index = single.instructions[0];
    const bool is_work = is_own_work(program.instructions[index]);
    int& stretch = open[single.stream];
    if (is_work && stretch >= 0 && single.waits.empty() && single.waits_for_previous_run.empty() &&
        (dispatches[stretch].instructions[0] < commit) == (index < commit)) {
      dispatches[stretch].instructions.push_back(index);
      dispatches[stretch].is_awaited = single.is_awaited;
    } else {
      stretch = static_cast<int>(dispatches.size());
      dispatches.push_back(std::move(single));
    }
    new_number.push_back(stretch);
    if (!is_work || dispatches[stretch].is_awaited) stretch = -1;
  }
  for (Dispatch& dispatch : dispatches) {
    for (int& other : dispatch.waits) other = new_number[other];
    for (int& other : dispatch.waits_for_previous_run) other = new_number[other];
  }
  return dispatches;
}

void choose_replays(const Program& program, std::vector<Dispatch>& dispatches) {
  std::vector<int64_t> replayed(program.devices.size());
  for (Dispatch& dispatch : dispatches) {
    if (!program.devices[dispatch.device()].replays || !is_own_work(program.instructions[dispatch.instructions[0]]))
      continue;
    const int64_t launches = launches_of(program, dispatch);
    dispatch.is_replayed = launches > 1 && (replayed[dispatch.device()] += launches) <= kMostReplayedLaunches;
  }
}

std::vector<int> ending_streams(const std::vector<Dispatch>& dispatches) {
  std::map<int, int> last_of_stream;
  std::vector<bool> is_followed(dispatches.size());
  for (int index = 0; index < std::ssize(dispatches); ++index) {
    last_of_stream[dispatches[index].stream] = index;
    for (int other : dispatches[index].waits) is_followed[other] = true;
  }
  std::vector<int> streams;
  for (const auto& [stream, last] : last_of_stream) {
    if (!is_followed[last]) streams.push_back(stream);
  }
  return streams;
}

}  // namespace

bool is_own_work(const Instruction& instruction) {
  return instruction.lane == Lane::compute &&
         (instruction.as<Launch>() != nullptr || instruction.as<Copy>() != nullptr);
}

Itinerary make_itinerary(const Program& program) {
  Itinerary itinerary{.inputs = input_fills(program)};
  const int commit = commit_point(program, itinerary.inputs);
  std::vector<Dispatch> singles = single_dispatches(program);
  drop_needless_waits(singles);
  itinerary.dispatches = joined_into_stretches(program, std::move(singles), commit);
  choose_replays(program, itinerary.dispatches);
  itinerary.commit = static_cast<int>(std::ranges::count_if(
      itinerary.dispatches, [&](const Dispatch& dispatch) { return dispatch.instructions[0] < commit; }));
  itinerary.ending_streams = ending_streams(itinerary.dispatches);
  return itinerary;
}

int first_variable_write(const Program& program) {
  std::vector<bool> is_variable(program.buffers.size());
  for (const VariableSlot& slot : program.variables) {
    for (int buffer : slot.buffers) is_variable[buffer] = true;
  }
  const auto writes_one = [&](const Instruction& instruction) {
    bool found = false;
    for_each_span(instruction, [&](const Span& span, Access access) {
      found = found || (access != Access::read && is_variable[span.buffer]);
    });
    return found;
  };
  return static_cast<int>(std::ranges::find_if(program.instructions, writes_one) - program.instructions.begin());
}

std::vector<HostCalls> count_host_calls(const Program& program, const Itinerary& itinerary) {
  std::vector<HostCalls> devices(program.devices.size());
  for (const Dispatch& dispatch : itinerary.dispatches) {
    HostCalls& calls = devices[dispatch.device()];
    calls.events += std::ssize(dispatch.waits) + std::ssize(dispatch.waits_for_previous_run) + int{dispatch.is_awaited};
    const Instruction& first = program.instructions[dispatch.instructions[0]];
    if (dispatch.is_replayed) {
      ++calls.replays;
    } else if (is_own_work(first)) {
      calls.launches += launches_of(program, dispatch);
    } else if (const auto* all_reduce = first.as<AllReduce>()) {
      calls.collectives += std::ssize(all_reduce->tensors);
    } else if (const auto* exchange = first.as<Exchange>()) {
      calls.collectives += std::ssize(exchange->sends) + std::ssize(exchange->receives);
    } else if (const auto* loop = first.as<Loop>()) {
      for (size_t body = 0; body < loop->tiles->bodies.size(); ++body)
        calls.launches += loop->tiles->tiles_of(body) * work_of(loop->tiles->bodies[body]).calls;
      calls.events += kTilesInFlight + cell_count(loop->tiles->counts());
    } else if (first.as<ReadInput>() == nullptr) {
      ++calls.launches;
    }
  }
  for (int stream : itinerary.ending_streams) ++devices[stream / kLaneCount].events;
  for (size_t device = 0; device < devices.size(); ++device) {
    for (const std::vector<InputPart>& fill : itinerary.inputs[device].fills) {
      std::set<Lane> lanes;
      for (const InputPart& part : fill) lanes.insert(program.instructions[part.instruction].lane);
      devices[device].launches += std::ssize(fill);
      // One event tells whether the device is idle meanwhile, and the others when the slot is free again.
      devices[device].events += 1 + std::ssize(lanes);
    }
  }
  return devices;
}

}  // namespace ortrain
