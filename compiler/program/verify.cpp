#include "compiler/program/verify.h"

#include <algorithm>

#include "compiler/program/itinerary.h"
#include "compiler/program/loop.h"
#include "compiler/program/ordering.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

std::string named(const Program& program, int step) {
  const size_t index = step % program.instructions.size();
  const Instruction& instruction = program.instructions[index];
  return text("instruction {} ({} of '{}' on {})", index, kind_of(program, instruction), instruction.layer,
              program.devices[instruction.device].name);
}

void verify_spans(const Program& program, int index) {
  const Instruction& instruction = program.instructions[index];
  for_each_span(instruction, [&](const Span& span, Access) {
    const Buffer& buffer = program.buffers.at(span.buffer);
    if (span.offset < 0 || span.offset + span.bytes > buffer.bytes || buffer.offset < 0 ||
        buffer.offset + buffer.bytes > program.arena(buffer.device, buffer.tier)) {
      bug("verify: {} reaches outside its buffer or arena", named(program, index));
    }
    const bool is_local = buffer.device == instruction.device;
    bool reachable = is_local && buffer.tier == Tier::device;
    if (instruction.as<Copy>() != nullptr) {
      reachable = buffer.tier != Tier::disk &&
                  share_a_process(program.devices[buffer.device], program.devices[instruction.device]);
    } else if (instruction.as<Loop>() != nullptr) {
      reachable = is_local;
    } else if (instruction.as<WriteOutput>() != nullptr) {
      reachable =
          is_local && buffer.tier == (program.devices[buffer.device].shares_host_memory ? Tier::device : Tier::host);
    }
    if (!reachable) {
      bug("verify: {} touches memory that is not its own, of '{}' on {}", named(program, index), buffer.layer,
          program.devices[buffer.device].name);
    }
    if (instruction.as<Launch>() != nullptr && (buffer.offset + span.offset) % kOperandAlignment != 0) {
      bug("verify: {} has a misaligned operand", named(program, index));
    }
  });
  const auto* copy = instruction.as<Copy>();
  if (copy != nullptr && copy->source.bytes != copy->target.bytes)
    bug("verify: {} changes size", named(program, index));
}

// Streams run in issue order, so a wait for an earlier instruction can never close a cycle.
void verify_waits(const Program& program, int index) {
  const Instruction& instruction = program.instructions[index];
  for (int earlier : instruction.waits) {
    if (earlier >= index)
      bug("verify: {} waits for an event that is not yet recorded, and could deadlock", named(program, index));
  }
  for (const auto* waits : {&instruction.waits, &instruction.waits_for_previous_run}) {
    for (int other : *waits) {
      if (!share_a_process(program.devices[program.instructions.at(other).device],
                           program.devices[instruction.device])) {
        bug("verify: {} waits for an event of another process", named(program, index));
      }
    }
  }
}

std::vector<int64_t> sizes_for(const std::vector<Message>& messages, int peer) {
  std::vector<int64_t> sizes;
  for (const Message& message : messages) {
    if (message.peer == peer) sizes.push_back(message.span.bytes);
  }
  return sizes;
}

bool carries_the_same(const AllReduce& member, const AllReduce& first) {
  const auto alike = [](const CollectiveTensor& a, const CollectiveTensor& b) {
    return a.dtype == b.dtype && a.count == b.count && a.combiner == b.combiner;
  };
  const auto holds = [](const Span& span, const CollectiveTensor& t) {
    return span.bytes == t.count * size_of(t.dtype);
  };
  return std::ranges::equal(member.tensors, first.tensors, alike) &&
         std::ranges::equal(member.spans, member.tensors, holds);
}

bool meets_its_peers(const Program& program, int first, int member) {
  const Instruction& instruction = program.instructions[member];
  const Exchange& own = *instruction.as<Exchange>();
  const auto exchange_of = [&](int peer) -> const Exchange* {
    const auto position = std::ranges::find(own.devices, peer) - own.devices.begin();
    return position < std::ssize(own.devices) ? program.instructions[first + position].as<Exchange>() : nullptr;
  };
  const auto is_met = [&](const Message& message) {
    const Exchange* other = exchange_of(message.peer);
    return other != nullptr && sizes_for(own.sends, message.peer) == sizes_for(other->receives, instruction.device) &&
           sizes_for(own.receives, message.peer) == sizes_for(other->sends, instruction.device);
  };
  return std::ranges::all_of(own.sends, is_met) && std::ranges::all_of(own.receives, is_met);
}

// Members that stand together in the one issue order reach every device in the same order. A CPU device keeps that
// order only within one stream.
void verify_collective(const Program& program, int first) {
  const Instruction& leader = program.instructions[first];
  const std::vector<int>& devices = *leader.collective();
  for (int i = 0; i < std::ssize(devices); ++i) {
    const Instruction* member =
        first + i < std::ssize(program.instructions) ? &program.instructions[first + i] : nullptr;
    if (member == nullptr || member->action.index() != leader.action.index() || *member->collective() != devices ||
        member->device != devices[i] ||
        (member->lane != Lane::collective && program.devices[devices[i]].shares_host_memory) ||
        std::ranges::any_of(member->waits, [&](int earlier) { return earlier >= first; })) {
      bug("verify: the collective at {} is not met by {} in the same order", named(program, first),
          program.devices[devices[i]].name);
    }
  }
  for (int member = first; member < first + std::ssize(devices); ++member) {
    const auto* all_reduce = program.instructions[member].as<AllReduce>();
    if (all_reduce != nullptr ? !carries_the_same(*all_reduce, *leader.as<AllReduce>())
                              : !meets_its_peers(program, first, member)) {
      bug("verify: the collective at {} differs in size from its other members", named(program, member));
    }
  }
}

void verify_access(const Program& program, const VectorClocks& clocks, int step, const Span& span, Access kind,
                   const AccessHistory::Segment& before) {
  if ((kind == Access::read || kind == Access::update) && before.buffer != span.buffer) {
    if (before.buffer < 0 || before.writer < 0)
      bug("verify: {} reads bytes that were never written", named(program, step));
    bug("verify: {} reads bytes that {} wrote for another buffer: they overlap, or it was never written",
        named(program, step), named(program, before.writer));
  }
  const auto require_after = [&](int earlier) {
    if (earlier < 0 || clocks.follows(step, earlier)) return;
    bug("verify: {} races with {}: no event orders them", named(program, step), named(program, earlier));
  };
  require_after(before.writer);
  if (kind != Access::read) std::ranges::for_each(before.readers, require_after);
}

// A kernel's own operands may share bytes only as whole spans of one buffer, which is working in place.
void verify_operands_apart(const Program& program, int index) {
  const Instruction& instruction = program.instructions[index];
  if (instruction.as<Launch>() == nullptr && instruction.as<Loop>() == nullptr) return;
  constexpr int64_t kTierSpacing = int64_t{1} << 61;
  std::vector<std::pair<Range, int>> ranges;
  for_each_span(instruction, [&](const Span& span, Access) {
    const Buffer& buffer = program.buffers[span.buffer];
    const int64_t begin = static_cast<int>(buffer.tier) * kTierSpacing + buffer.offset + span.offset;
    ranges.push_back({{begin, begin + span.bytes}, span.buffer});
  });
  std::ranges::sort(ranges, {}, [](const auto& range) { return range.first.begin; });
  for (size_t i = 1; i < ranges.size(); ++i) {
    if (ranges[i].first.begin < ranges[i - 1].first.end && ranges[i].second != ranges[i - 1].second) {
      bug("verify: two buffers of {} overlap", named(program, index));
    }
  }
}

void verify_accesses(const Program& program) {
  const int length = static_cast<int>(program.instructions.size());
  VectorClocks clocks(program);
  AccessHistory history(program);
  for (int step = 0; step < 2 * length; ++step) {
    const Instruction& instruction = program.instructions[step % length];
    clocks.begin(step);
    for (int earlier : instruction.waits) clocks.wait(step, step - step % length + earlier);
    if (step >= length) {
      for (int earlier : instruction.waits_for_previous_run) clocks.wait(step, earlier);
    }
    for_each_span(instruction, [&](const Span& span, Access kind) {
      history.access(step, span, kind,
                     [&](const auto& before) { verify_access(program, clocks, step, span, kind, before); });
    });
  }
}

void verify_colocation(const Program& program) {
  std::map<std::string, std::pair<const VariableSlot*, std::vector<int>>> first_of_group;
  for (const VariableSlot& variable : program.variables) {
    std::vector<int> devices;
    for (int buffer : variable.buffers) devices.push_back(program.buffers[buffer].device);
    const auto& [first, expected] = first_of_group.try_emplace(variable.group, &variable, devices).first->second;
    check(devices == expected, "verify: '{}' and '{}' are colocated, but are on different devices", first->name,
          variable.name);
  }
}

}  // namespace

void verify(const Program& program) {
  const int length = static_cast<int>(program.instructions.size());
  for (int index = 0; index < length; ++index) {
    verify_spans(program, index);
    verify_waits(program, index);
    verify_operands_apart(program, index);
    if (program.instructions[index].as<Loop>() != nullptr) verify_loop(program, program.instructions[index]);
  }
  for (int index = 0; index < length; index += program.issued_together(index)) {
    if (program.instructions[index].collective() != nullptr) verify_collective(program, index);
  }
  verify_accesses(program);
  verify_colocation(program);
  if (const int write = first_variable_write(program); write < commit_point(program, input_fills(program))) {
    bug("verify: {} changes a variable before all input has been read", named(program, write));
  }
}

}  // namespace ortrain
