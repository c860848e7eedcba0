#include "compiler/search/cost_model.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "compiler/program/itinerary.h"
#include "compiler/program/loop.h"

namespace ortrain {
namespace {

// What the devices' descriptions do not cover: one 400 Gb/s adapter a GPU.
constexpr double kNetworkBytesPerSecond = 45e9;
constexpr double kNetworkLatencySeconds = 1e-5;
// What the host's calls usually take.
constexpr double kReplaySeconds = 10e-6;
constexpr double kCollectiveCallSeconds = 10e-6;
constexpr double kEventCallSeconds = 1.2e-6;

double copy_seconds(const Program& program, const Instruction& instruction, const Copy& copy) {
  const DeviceInfo& device = program.devices[instruction.device];
  const Buffer& source = program.buffers[copy.source.buffer];
  const Buffer& target = program.buffers[copy.target.buffer];
  const auto bytes = static_cast<double>(copy.source.bytes);
  if (source.device != target.device)
    return slowest_link(program.devices, {source.device, target.device}).seconds(bytes);
  if (source.tier == target.tier) return device.launch_seconds + 2 * bytes / device.memory_bytes_per_second;
  return device.launch_seconds + bytes / device.host_bytes_per_second;
}

// A device cannot run faster than the thread that issues its work, which CPU devices of one process share.
double issuing_seconds(const Program& program) {
  const std::vector<HostCalls> calls = count_host_calls(program, make_itinerary(program));
  std::map<std::tuple<int, int, size_t>, double> by_thread;
  double longest = 0;
  for (size_t index = 0; index < calls.size(); ++index) {
    const DeviceInfo& device = program.devices[index];
    const auto [launches, replays, collectives, events] = calls[index];
    double& seconds = by_thread[{device.machine, device.rank, device.replays ? index : 0}];
    seconds += device.launch_seconds * static_cast<double>(launches) + kReplaySeconds * static_cast<double>(replays) +
               kCollectiveCallSeconds * static_cast<double>(collectives) +
               kEventCallSeconds * static_cast<double>(events);
    longest = std::max(longest, seconds);
  }
  return longest;
}

// A device's collectives take turns, whichever streams they are on.
int queue_of(const Instruction& instruction) {
  if (instruction.collective() == nullptr) return instruction.stream();
  return instruction.device * kLaneCount + static_cast<int>(Lane::collective);
}

// Plays a run behind the one whose timings are given, if any.
std::vector<Timing> play(const Program& program, const std::vector<Timing>& previous,
                         std::vector<double>& stream_free) {
  std::vector<Timing> timings(program.instructions.size());
  for (int first = 0; first < std::ssize(timings); first += program.issued_together(first)) {
    const int last = first + program.issued_together(first);
    double ready = 0;
    for (int index = first; index < last; ++index) {
      const Instruction& instruction = program.instructions[index];
      ready = std::max({ready, stream_free[instruction.stream()], stream_free[queue_of(instruction)]});
      for (int earlier : instruction.waits) ready = std::max(ready, timings[earlier].end);
      for (int earlier : instruction.waits_for_previous_run)
        ready = std::max(ready, previous.empty() ? 0 : previous[earlier].end);
    }
    for (int index = first; index < last; ++index) {
      timings[index] = {ready, ready + seconds_of(program, program.instructions[index])};
      const Instruction& instruction = program.instructions[index];
      stream_free[instruction.stream()] = stream_free[queue_of(instruction)] = timings[index].end;
    }
  }
  return timings;
}

}  // namespace

Wire slowest_link(const std::vector<DeviceInfo>& all, const std::vector<int>& devices) {
  Wire link{HUGE_VAL, 0};
  for (int index : devices) {
    const DeviceInfo& device = all[index];
    link = {std::min(link.bytes_per_second, device.link_bytes_per_second),
            std::max(link.latency, device.link_latency_seconds)};
    if (device.machine != all[devices[0]].machine) {
      link = {std::min(link.bytes_per_second, kNetworkBytesPerSecond), std::max(link.latency, kNetworkLatencySeconds)};
    }
  }
  return link;
}

// A ring's bytes and a tree's hops, as collective libraries choose between the two.
Wire all_reduce_wire(const std::vector<DeviceInfo>& all, const std::vector<int>& devices) {
  const Wire link = slowest_link(all, devices);
  const auto members = static_cast<double>(devices.size());
  return {link.bytes_per_second * members / (2 * (members - 1)), link.latency * std::ceil(std::log2(members))};
}

double seconds_of(const Program& program, const Instruction& instruction) {
  const DeviceInfo& device = program.devices[instruction.device];
  if (const auto* launch = instruction.as<Launch>()) {
    const auto moving = [&](int64_t bytes) { return static_cast<double>(bytes) / device.memory_bytes_per_second; };
    return device.launch_seconds * static_cast<double>(launch->kernel->launches()) +
           std::max(launch->flops / device.flops_per_second, moving(launch->bytes_moved)) +
           moving(launch->kernel->extra_bytes());
  }
  if (const auto* copy = instruction.as<Copy>()) return copy_seconds(program, instruction, *copy);
  if (const auto* loop = instruction.as<Loop>()) {
    return loop_seconds(*loop->tiles, device, [](const Program& body) {
      double seconds = 0;
      for (const Instruction& each : body.instructions) seconds += seconds_of(body, each);
      return seconds;
    });
  }
  if (const auto* input = instruction.as<ReadInput>()) {
    return device.launch_seconds + static_cast<double>(input->target.bytes) / device.host_bytes_per_second;
  }
  const auto bytes = static_cast<double>(transferred_bytes(instruction));
  if (const auto* all_reduce = instruction.as<AllReduce>())
    return all_reduce_wire(program.devices, all_reduce->members()).seconds(bytes);
  const auto* exchange = instruction.as<Exchange>();
  if (exchange == nullptr) return 0;
  std::vector<int> ends{instruction.device};
  for (const auto* messages : {&exchange->sends, &exchange->receives})
    std::ranges::transform(*messages, std::back_inserter(ends), &Message::peer);
  return slowest_link(program.devices, ends).seconds(bytes);
}

std::vector<Timing> simulate(const Program& program) {
  std::vector<double> stream_free(program.stream_count());
  return play(program, {}, stream_free);
}

double predicted_seconds(const Program& program) {
  std::vector<double> stream_free(program.stream_count());
  const std::vector<Timing> first = play(program, {}, stream_free);
  const double first_end = std::ranges::max(stream_free);
  play(program, first, stream_free);
  return std::max(std::ranges::max(stream_free) - first_end, issuing_seconds(program));
}

}  // namespace ortrain
