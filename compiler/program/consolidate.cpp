#include "compiler/program/consolidate.h"

#include <algorithm>
#include <map>
#include <span>

#include "runtime/units.h"

namespace ortrain {
namespace {

constexpr int64_t kScalarBytes = kKiB;
// Joined tensors all live as long as the longest-lived of them, so large ones stay apart.
constexpr int64_t kMostJoinedBytes = 256 * kKiB;

bool is_on_gpu(const Program& program, const Instruction& instruction) {
  return !program.devices[instruction.device].shares_host_memory;
}

// For each buffer, the last instruction that changes it.
std::vector<int> last_writers(const Program& program) {
  std::vector<int> writers(program.buffers.size(), -1);
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    for_each_span(program.instructions[index], [&](const Span& span, Access access) {
      if (access != Access::read) writers[span.buffer] = index;
    });
  }
  return writers;
}

class TensorJoiner {
 public:
  explicit TensorJoiner(Program& program) : program_(program), places_(program.buffers.size()) {}

  void run() {
    for (int first = 0; first < std::ssize(program_.instructions); first += program_.issued_together(first)) {
      if (program_.instructions[first].as<AllReduce>() == nullptr) continue;
      join(std::span(program_.instructions).subspan(first, program_.issued_together(first)));
    }
    for (Instruction& instruction : program_.instructions) {
      for_each_span(instruction, [&](Span& span, Access) {
        if (span.buffer >= std::ssize(places_) || places_[span.buffer].buffer < 0) return;
        span = {places_[span.buffer].buffer, places_[span.buffer].offset + span.offset, span.bytes};
      });
    }
  }

 private:
  bool is_joinable(const Span& span) const {
    if (span.bytes == 0 || span.bytes > kMostJoinedBytes || span.bytes % kOperandAlignment != 0) return false;
    const Buffer& buffer = program_.buffers[span.buffer];
    return span.bytes == buffer.bytes && !buffer.persistent && places_[span.buffer].buffer < 0;
  }

  // The tensors that can travel together, by their positions.
  std::vector<std::vector<size_t>> groups_in(std::span<const Instruction> members) const {
    const std::vector<CollectiveTensor>& tensors = members[0].as<AllReduce>()->tensors;
    std::vector<std::vector<size_t>> groups;
    std::map<std::pair<DType, Combiner>, std::vector<size_t>> alike;
    for (size_t i = 0; i < tensors.size(); ++i) {
      const bool joinable = std::ranges::all_of(
          members, [&](const Instruction& member) { return is_joinable(member.as<AllReduce>()->spans[i]); });
      (joinable ? alike[{tensors[i].dtype, tensors[i].combiner}] : groups.emplace_back()).push_back(i);
    }
    for (const auto& [kind, group] : alike) groups.push_back(group);
    return groups;
  }

  Span joined(const std::vector<Span>& spans, const std::vector<size_t>& group) {
    if (group.size() == 1) return spans[group[0]];
    Span all{static_cast<int>(program_.buffers.size())};
    for (size_t i : group) {
      places_[spans[i].buffer] = {all.buffer, all.bytes};
      all.bytes += spans[i].bytes;
    }
    Buffer buffer = program_.buffers[spans[group[0]].buffer];
    buffer.bytes = all.bytes;
    program_.buffers.push_back(std::move(buffer));
    return all;
  }

  void join(std::span<Instruction> members) {
    const std::vector<std::vector<size_t>> groups = groups_in(members);
    for (Instruction& member : members) {
      AllReduce& old = std::get<AllReduce>(member.action);
      AllReduce all_reduce{.devices = old.devices, .twins = old.twins};
      for (const std::vector<size_t>& group : groups) {
        CollectiveTensor& tensor = all_reduce.tensors.emplace_back(old.tensors[group[0]]);
        tensor.count = all_reduce.spans.emplace_back(joined(old.spans, group)).bytes / size_of(tensor.dtype);
      }
      old = std::move(all_reduce);
    }
  }

  Program& program_;
  std::vector<Span> places_;  // By buffer: where it lies in the one that has taken it in.
};

bool touches(const Instruction& instruction, const AllReduce& all_reduce) {
  bool found = false;
  for_each_span(instruction, [&](const Span& span, Access) {
    found = found || std::ranges::count(all_reduce.spans, span.buffer, &Span::buffer) > 0;
  });
  return found;
}

// Those between the kernel that makes their tensors and the one that needs them, as BatchNorm's are.
void move_awaited_all_reduces(Program& program) {
  std::vector<const Instruction*> last_computed(program.devices.size());
  std::vector<Instruction*> candidates(program.devices.size());
  for (Instruction& instruction : program.instructions) {
    const Instruction*& last = last_computed[instruction.device];
    Instruction*& candidate = candidates[instruction.device];
    if (instruction.lane == Lane::compute) {
      if (candidate != nullptr && touches(instruction, *candidate->as<AllReduce>())) candidate->lane = Lane::compute;
      candidate = nullptr;
      last = &instruction;
    } else if (const auto* all_reduce = instruction.as<AllReduce>()) {
      if (is_on_gpu(program, instruction) && last != nullptr && touches(*last, *all_reduce)) candidate = &instruction;
    }
  }
}

}  // namespace

void gather_inputs_and_outputs(Program& program) {
  if (program.devices[0].shares_host_memory) return;
  const std::vector<int> writers = last_writers(program);
  const auto has_own_memory = [&](const Span& span) { return program.buffers[span.buffer].persistent; };
  std::vector<Instruction> inputs;
  std::vector<Instruction> work;
  std::vector<Instruction> outputs;
  std::vector<bool> is_downloaded_last(program.buffers.size());
  std::vector<Instruction> downloads;
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    Instruction& instruction = program.instructions[index];
    std::vector<Instruction>* place = &work;
    if (const auto* input = instruction.as<ReadInput>(); input != nullptr && has_own_memory(input->target)) {
      if (input->target.bytes <= kScalarBytes) instruction.lane = Lane::compute;
      place = &inputs;
    } else if (const auto* copy = instruction.as<Copy>();
               copy != nullptr && instruction.lane == Lane::store && has_own_memory(copy->source) &&
               has_own_memory(copy->target) && copy->source.bytes <= kScalarBytes &&
               writers[copy->source.buffer] < index) {
      instruction.lane = Lane::compute;
      is_downloaded_last[copy->target.buffer] = true;
      place = &downloads;
    } else if (const auto* output = instruction.as<WriteOutput>()) {
      if (is_downloaded_last[output->source.buffer]) place = &outputs;
    }
    place->push_back(std::move(instruction));
  }
  std::ranges::stable_sort(outputs, {}, &Instruction::device);
  program.instructions = std::move(inputs);
  for (std::vector<Instruction>* later : {&work, &downloads, &outputs})
    std::ranges::move(*later, std::back_inserter(program.instructions));
}

void consolidate_all_reduces(Program& program) {
  TensorJoiner(program).run();
  move_awaited_all_reduces(program);
}

}  // namespace ortrain
