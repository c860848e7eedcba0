#include "compiler/program/input_fills.h"

#include <algorithm>

#include "runtime/units.h"

namespace ortrain {
namespace {

// A CPU device gains little from reading far ahead, since the same cores compute.
int64_t largest_slot(const Program& program, int device) {
  constexpr int64_t kLeast = 8 * kMiB;
  if (program.devices[device].shares_host_memory || program.arena_bytes.empty()) return kLeast;
  return std::clamp(program.arena(device, Tier::device) / 8, kLeast, 256 * kMiB);
}

}  // namespace

std::vector<Region> slabs_of(const Region& region, int64_t most_elements) {
  const auto longer = std::ranges::find_if(region, [](Range range) { return range.size() > 1; });
  if (element_count(region) <= most_elements || longer == region.end()) return {region};
  const auto axis = longer - region.begin();
  const int64_t longest_step = std::max<int64_t>(1, most_elements / (element_count(region) / longer->size()));
  const int64_t step = ceil_div(longer->size(), ceil_div(longer->size(), longest_step));
  std::vector<Region> slabs;
  for (int64_t begin = longer->begin; begin < longer->end; begin += step) {
    Region slab = region;
    slab[axis] = {begin, std::min(begin + step, longer->end)};
    for (Region& smaller : slabs_of(slab, most_elements)) slabs.push_back(std::move(smaller));
  }
  return slabs;
}

std::vector<InputFills> input_fills(const Program& program) {
  std::vector<InputFills> devices(program.devices.size());
  std::vector<int64_t> used(devices.size());
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    const auto* input = program.instructions[index].as<ReadInput>();
    if (input == nullptr) continue;
    const int device = program.instructions[index].device;
    auto& [fills, slot_bytes] = devices[device];
    const int64_t limit = largest_slot(program, device);
    const int64_t element_bytes = input->target.bytes / element_count(input->region);
    for (const Region& slab : slabs_of(input->region, limit / element_bytes)) {
      const Span target{input->target.buffer, input->target.offset + offset_of(slab, input->region) * element_bytes,
                        element_count(slab) * element_bytes};
      if (fills.empty() || used[device] + target.bytes > limit) {
        fills.emplace_back();
        used[device] = 0;
      }
      fills.back().push_back({index, slab, target, used[device]});
      used[device] += round_up(target.bytes, kBufferAlignment);
      slot_bytes = std::max(slot_bytes, used[device]);
    }
  }
  return devices;
}

int commit_point(const Program& program, const std::vector<InputFills>& inputs) {
  const bool has_loops = std::ranges::any_of(program.instructions, &Instruction::as<Loop>);
  if (!has_loops && std::ranges::all_of(inputs, [](const InputFills& input) { return input.fills.size() <= 1; }))
    return 0;
  const auto reads = [](const Instruction& some) {
    return some.as<ReadInput>() != nullptr || some.as<Loop>() != nullptr;
  };
  int end = static_cast<int>(program.instructions.size());
  while (!reads(program.instructions[end - 1])) --end;
  return end;
}

}  // namespace ortrain
