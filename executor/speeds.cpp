#include "executor/speeds.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>

#include "compiler/search/budget.h"
#include "ops/convolution.h"
#include "runtime/error.h"
#include "runtime/user_cache.h"

namespace ortrain {
namespace {

constexpr const char* kCacheKind = "device-speeds-v1";

// A middle layer of a U-Net, with enough samples to take the described device about 5 ms.
Graph probe_for(const DeviceInfo& device) {
  constexpr int64_t kSide = 64;
  constexpr int64_t kChannels = 128;
  constexpr double kFlopsPerSample = 2.0 * kSide * kSide * 9 * kChannels * kChannels;
  const int64_t samples = std::clamp<int64_t>(std::llround(5e-3 * device.flops_per_second / kFlopsPerSample), 1, 64);
  Graph graph;
  graph.layer = "the timing of " + device.name;
  const ValueId x = graph.add_variable("x", {{samples, kSide, kSide, kChannels}});
  const ValueId weight = graph.add_variable("weight", {{kChannels, 3, 3, kChannels}});
  const Window window(2, {.size = 3, .pad = 1});
  graph.assignments.push_back(
      {x, graph.add(Convolution(Convolution::Direction::forward, window, {kSide, kSide}), {x, weight})});
  return graph;
}

// The kernel is launched by hand, since a session would involve the other processes.
double time_convolution(Backend& backend, int device) {
  constexpr int kLaunches = 8;
  const Graph graph = probe_for(backend.devices()[device]);
  const Program program = Compiler(graph, backend, {.devices = {device}, .shares = {1}}, {}).unconstrained().program;
  const Instruction& instruction = *std::ranges::max_element(program.instructions, {}, [](const Instruction& each) {
    return each.as<Launch>() != nullptr ? each.as<Launch>()->flops : 0;
  });
  const Launch& launch = *instruction.as<Launch>();
  const Memory arena = backend.allocate(device, program.arena(device, Tier::device));
  const auto address = [&](const Span& span) -> std::byte* {
    return span.bytes == 0 ? nullptr : arena.get() + program.buffers[span.buffer].offset + span.offset;
  };
  KernelArguments arguments{.workspace = address(launch.workspace), .kept = address(launch.kept)};
  for (const Span& span : launch.inputs) arguments.inputs.push_back(address(span));
  for (const Span& span : launch.outputs) arguments.outputs.push_back(address(span));

  const std::unique_ptr<Stream> stream = backend.make_stream(device);
  const std::unique_ptr<Event> begin = backend.make_event(device, true);
  const std::unique_ptr<Event> end = backend.make_event(device, true);
  double fastest = HUGE_VAL;
  for (int round = 0; round < kLaunches; ++round) {
    stream->record(*begin);
    launch.kernel->launch(*stream, arguments, instruction.layer);
    stream->record(*end);
    end->synchronize();
    fastest = std::min(fastest, end->seconds_since(*begin));
  }
  return std::round(launch.flops / fastest);
}

double rate_of(Backend& backend, int device) {
  const std::string key = text("{} in {}{}", backend.devices()[device].model, name_of(backend.options().precision),
                               backend.options().direct_convolutions ? ", direct" : "");
  const double stored = std::strtod(read_from_cache(kCacheKind, key).c_str(), nullptr);
  if (std::isfinite(stored) && stored >= 1) return stored;
  const double measured = time_convolution(backend, device);
  write_to_cache(kCacheKind, key, text("{:.0f}\n", measured));
  return measured;
}

}  // namespace

std::vector<std::string> measure_unequal_devices(Backend& backend) {
  const std::vector<DeviceInfo>& devices = backend.devices();
  if (devices[0].is_only_described ||
      std::ranges::count(devices, devices[0].model, &DeviceInfo::model) == std::ssize(devices)) {
    return {};
  }
  std::map<std::string, double> rates;
  std::vector<std::string> notes;
  for (int device = 0; device < std::ssize(devices); ++device) {
    const DeviceInfo& info = devices[device];
    auto [entry, is_new] = rates.try_emplace(info.model);
    if (is_new) {
      if (info.rank == backend.rank()) entry->second = rate_of(backend, device);
      backend.broadcast(&entry->second, sizeof(double), info.rank);
      notes.push_back(text("{} ({}) was timed at {:.0f} GFLOP/s.", info.name, info.model, entry->second / 1e9));
    }
    backend.set_flops_per_second(device, entry->second);
  }
  return notes;
}

}  // namespace ortrain
