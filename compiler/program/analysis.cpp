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

MemoryUse memory_use_of(const Program& program, const std::vector<Lifetime>& spans,
                        const std::vector<size_t>& buffers) {
  std::map<int, BytesByRole> changes{{0, {}}};
  for (size_t index : buffers) {
    const Buffer& buffer = program.buffers[index];
    changes[spans[index].first][static_cast<int>(buffer.role)] += buffer.bytes;
    changes[spans[index].last + 1][static_cast<int>(buffer.role)] -= buffer.bytes;
  }
  MemoryUse use;
  BytesByRole bytes{};
  for (const auto& [from, change] : changes) {
    std::ranges::transform(bytes, change, bytes.begin(), std::plus());
    use.alive.push_back({from, bytes});
  }
  const auto total = [](const MemoryUse::Level& level) { return std::reduce(level.bytes.begin(), level.bytes.end()); };
  use.peak = std::ranges::max(use.alive, {}, total).from;
  std::map<std::string, int64_t> by_layer;
  for (size_t index : buffers) {
    const Buffer& buffer = program.buffers[index];
    if (spans[index].overlaps({use.peak, use.peak})) by_layer[buffer.layer] += buffer.bytes;
  }
  use.at_peak = largest_first(by_layer);
  return use;
}

}  // namespace

const BytesByRole& MemoryUse::during(int instruction) const {
  return std::prev(std::ranges::upper_bound(alive, instruction, {}, &Level::from))->bytes;
}

std::vector<MemoryUse> memory_use(const Program& program) {
  const std::vector<Lifetime> spans = lifetimes(program);
  std::vector<std::vector<size_t>> by_device(program.devices.size());
  for (size_t index = 0; index < spans.size(); ++index) {
    const Buffer& buffer = program.buffers[index];
    if (buffer.tier == Tier::device && spans[index].is_used()) by_device[buffer.device].push_back(index);
  }
  std::vector<MemoryUse> uses;
  for (const std::vector<size_t>& buffers : by_device) uses.push_back(memory_use_of(program, spans, buffers));
  for (const auto& [twin, lowered] : program.twins) uses[twin] = uses[lowered];
  return uses;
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
    for (const auto& [device, buffer] : program.holders_of(slot))
      devices += (devices.empty() ? "" : ", ") + program.devices[device].name;
    lines.push_back(text("{}{}: {} {}", slot.name, slot.group == slot.name ? "" : " (with " + slot.group + ")",
                         slot.buffers.size() > 1 ? "mirrored on" : "on", devices));
  }
  return lines;
}

}  // namespace ortrain
