#include "compiler/program/analysis.h"

#include <algorithm>
#include <numeric>

#include "runtime/error.h"

namespace ortrain {
namespace {

template <typename Amount>
std::vector<std::pair<std::string, Amount>> largest_first(const std::map<std::string, Amount>& amounts) {
  std::vector<std::pair<std::string, Amount>> result(amounts.begin(), amounts.end());
  std::ranges::stable_sort(result, std::greater(), &std::pair<std::string, Amount>::second);
  return result;
}

}  // namespace

MemoryUse memory_use(const Program& program, int device) {
  const std::vector<Lifetime> spans = lifetimes(program);
  const auto is_here = [&](size_t index) {
    const Buffer& buffer = program.buffers[index];
    return buffer.device == device && buffer.tier == Tier::device && spans[index].is_used();
  };
  MemoryUse use{.alive = std::vector<BytesByRole>(program.instructions.size() + 2)};
  for (size_t index = 0; index < spans.size(); ++index) {
    if (!is_here(index)) continue;
    const auto role = static_cast<int>(program.buffers[index].role);
    use.alive[spans[index].first][role] += program.buffers[index].bytes;
    use.alive[spans[index].last + 1][role] -= program.buffers[index].bytes;
  }
  use.alive.resize(std::max<size_t>(program.instructions.size(), 1));
  for (size_t i = 1; i < use.alive.size(); ++i) {
    std::ranges::transform(use.alive[i], use.alive[i - 1], use.alive[i].begin(), std::plus());
  }
  const auto total = [](const BytesByRole& bytes) { return std::accumulate(bytes.begin(), bytes.end(), int64_t{0}); };
  use.peak = static_cast<int>(std::ranges::max_element(use.alive, {}, total) - use.alive.begin());
  std::map<std::string, int64_t> by_layer;
  for (size_t index = 0; index < spans.size(); ++index) {
    const Buffer& buffer = program.buffers[index];
    if (is_here(index) && spans[index].overlaps({use.peak, use.peak})) by_layer[buffer.layer] += buffer.bytes;
  }
  use.at_peak = largest_first(by_layer);
  return use;
}

TimeUse time_use(const Timeline& timeline) {
  const Program& program = *timeline.program;
  TimeUse use{.busy = std::vector<double>(program.devices.size())};
  std::map<std::string, double> by_kernel;
  std::map<std::string, double> by_layer;
  for (size_t index = 0; index < timeline.timings.size(); ++index) {
    const Instruction& instruction = program.instructions[index];
    const double seconds = timeline.timings[index].end - timeline.timings[index].begin;
    use.seconds = std::max(use.seconds, timeline.timings[index].end);
    if (instruction.lane == Lane::compute) use.busy[instruction.device] += seconds;
    by_kernel[kernel_of(program, instruction)] += seconds;
    by_layer[instruction.layer] += seconds;
  }
  for (double& busy : use.busy) busy = use.seconds > 0 ? busy / use.seconds : 0;
  use.by_kernel = largest_first(by_kernel);
  use.by_layer = largest_first(by_layer);
  return use;
}

std::string kernel_of(const Program& program, const Instruction& instruction) {
  const auto* launch = instruction.as<Launch>();
  const std::string kind = kind_of(program, instruction);
  return launch != nullptr && !launch->op->is_cheap() ? text("{} ({})", kind, launch->kernel->name()) : kind;
}

std::vector<std::string> placement_log(const Program& program) {
  std::vector<std::string> lines;
  for (const VariableSlot& slot : program.variables) {
    std::string devices;
    for (int buffer : slot.buffers)
      devices += (devices.empty() ? "" : ", ") + program.devices[program.buffers[buffer].device].name;
    lines.push_back(text("{}{}: {} {}", slot.name, slot.group == slot.name ? "" : " (with " + slot.group + ")",
                         slot.buffers.size() > 1 ? "mirrored on" : "on", devices));
  }
  return lines;
}

}  // namespace ortrain
