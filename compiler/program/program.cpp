#include "compiler/program/program.h"

#include <algorithm>
#include <utility>

#include "runtime/graph.h"

#include "runtime/error.h"

namespace ortrain {
namespace {

template <typename SomeInstruction, typename Visitor>
void visit_spans(SomeInstruction& instruction, const Visitor& visitor) {
  const auto visit = [&](auto& span, Access access) {
    if (span.bytes > 0) visitor(span, access);
  };
  if (auto* launch = std::get_if<Launch>(&instruction.action)) {
    for (auto& span : launch->inputs) visit(span, Access::read);
    for (auto& span : launch->outputs) visit(span, Access::write);
    visit(launch->workspace, Access::scratch);
    visit(launch->kept, Access::scratch);
  } else if (auto* copy = std::get_if<Copy>(&instruction.action)) {
    visit(copy->source, Access::read);
    visit(copy->target, Access::write);
  } else if (auto* all_reduce = std::get_if<AllReduce>(&instruction.action)) {
    for (auto& span : all_reduce->spans) visit(span, Access::update);
  } else if (auto* exchange = std::get_if<Exchange>(&instruction.action)) {
    for (auto& message : exchange->sends) visit(message.span, Access::read);
    for (auto& message : exchange->receives) visit(message.span, Access::write);
  } else if (auto* loop = std::get_if<Loop>(&instruction.action)) {
    for (auto& [span, access] : loop->spans) visit(span, access);
    visit(loop->workspace, Access::scratch);
    visit(loop->staging, Access::scratch);
  } else if (auto* input = std::get_if<ReadInput>(&instruction.action)) {
    visit(input->target, Access::write);
  } else {
    visit(std::get<WriteOutput>(instruction.action).source, Access::read);
  }
}

}  // namespace

const char* name_of(BufferRole role) {
  constexpr std::array kNames{"weights", "optimizer_state", "activations", "gradients", "workspace", "communication"};
  return kNames[static_cast<int>(role)];
}

const char* name_of(Lane lane) {
  return std::array{"compute", "copy", "collective", "load", "store"}[static_cast<int>(lane)];
}

const std::vector<int>* Instruction::collective() const {
  if (const auto* all_reduce = as<AllReduce>()) return &all_reduce->devices;
  if (const auto* exchange = as<Exchange>()) return &exchange->devices;
  return nullptr;
}

std::vector<int> AllReduce::members() const {
  std::vector<int> all;
  std::ranges::merge(devices, twins, std::back_inserter(all));
  return all;
}

std::map<int, int> Program::holders_of(const VariableSlot& slot) const {
  std::map<int, int> holders;
  for (int buffer : slot.buffers) holders[buffers[buffer].device] = buffer;
  for (const auto& [twin, lowered] : twins) holders[twin] = holders.at(lowered);
  return holders;
}

int Program::issued_together(int first) const {
  const std::vector<int>* members = instructions[first].collective();
  return members != nullptr ? static_cast<int>(members->size()) : 1;
}

void for_each_span(Instruction& instruction, const std::function<void(Span&, Access)>& visit) {
  visit_spans(instruction, visit);
}

void for_each_span(const Instruction& instruction, const std::function<void(const Span&, Access)>& visit) {
  visit_spans(instruction, visit);
}

std::vector<Lifetime> accessed_during(const Program& program) {
  std::vector<Lifetime> result(program.buffers.size());
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    for_each_span(program.instructions[index], [&](const Span& span, Access) {
      Lifetime& lifetime = result[span.buffer];
      lifetime = {lifetime.is_used() ? lifetime.first : index, index};
    });
  }
  return result;
}

std::vector<Lifetime> lifetimes(const Program& program) {
  std::vector<Lifetime> result = accessed_during(program);
  for (size_t buffer = 0; buffer < result.size(); ++buffer) {
    if (program.buffers[buffer].persistent) result[buffer] = {0, static_cast<int>(program.instructions.size())};
  }
  return result;
}

std::string kind_of(const Program& program, const Instruction& instruction) {
  if (const auto* launch = instruction.as<Launch>()) return launch->op->name();
  if (const auto* copy = instruction.as<Copy>()) {
    const Buffer& source = program.buffers[copy->source.buffer];
    const Buffer& target = program.buffers[copy->target.buffer];
    if (source.tier == target.tier) return source.device == target.device ? "local copy" : "peer copy";
    return target.tier == Tier::host ? "download" : "upload";
  }
  if (instruction.as<Loop>() != nullptr) return "loop over tiles";
  if (instruction.as<AllReduce>() != nullptr) return "all-reduce";
  if (instruction.as<Exchange>() != nullptr) return "exchange";
  return instruction.as<ReadInput>() != nullptr ? "read input" : "write output";
}

int64_t transferred_bytes(const Instruction& instruction) {
  if (instruction.as<Launch>() != nullptr || instruction.as<Loop>() != nullptr) return 0;
  const Access counted_once = instruction.as<ReadInput>() != nullptr ? Access::read : Access::write;
  int64_t bytes = 0;
  for_each_span(instruction,
                [&](const Span& span, Access access) { bytes += access == counted_once ? 0 : span.bytes; });
  return bytes;
}

std::string communication_of(const Program& program) {
  std::string result;
  for (const ProgramPort& port : program.inputs)
    result += text("input {} of {}\n", port.name, to_string(port.type.shape));
  for (const VariableSlot& slot : program.variables)
    result += text("variable {} of {}\n", slot.name, to_string(slot.type.shape));
  for (int first = 0; first < std::ssize(program.instructions); first += program.issued_together(first)) {
    const Instruction& instruction = program.instructions[first];
    if (instruction.collective() == nullptr) continue;
    result += text("{} of {} bytes for {}\n", kind_of(program, instruction), transferred_bytes(instruction),
                   instruction.layer);
  }
  return result;
}

std::string to_string(const Program& program) {
  std::string result;
  for (size_t index = 0; index < program.instructions.size(); ++index) {
    const Instruction& instruction = program.instructions[index];
    result += text("{:5} {} {:10} {}", index, program.devices[instruction.device].name, name_of(instruction.lane),
                   kind_of(program, instruction));
    for_each_span(instruction, [&](const Span& span, Access access) {
      result += text(" {}b{}+{}:{}", access == Access::read ? "" : ">", span.buffer, span.offset, span.bytes);
    });
    for (int earlier : instruction.waits) result += text(" after {}", earlier);
    result += text("  # {}\n", instruction.layer);
  }
  return result;
}

std::string to_dot(const Program& program) {
  std::vector<std::string> streams(program.stream_count());
  std::vector<int> latest(program.stream_count(), -1);
  std::string waits;
  for (int index = 0; index < std::ssize(program.instructions); ++index) {
    const Instruction& instruction = program.instructions[index];
    std::string& lines = streams[instruction.stream()];
    lines += text("    i{} [label={}];\n", index, dot_string(instruction.layer + "\n" + kind_of(program, instruction)));
    if (const int before = std::exchange(latest[instruction.stream()], index); before >= 0) {
      lines += text("    i{} -> i{};\n", before, index);
    }
    for (int earlier : instruction.waits) waits += text("  i{} -> i{} [style=dashed];\n", earlier, index);
  }
  std::string result = "digraph ortrain {\n  node [shape=box];\n";
  for (int stream = 0; stream < program.stream_count(); ++stream) {
    if (streams[stream].empty()) continue;
    const std::string title =
        text("{} {}", program.devices[stream / kLaneCount].name, name_of(static_cast<Lane>(stream % kLaneCount)));
    result += text("  subgraph cluster{} {{\n    label={};\n{}  }}\n", stream, dot_string(title), streams[stream]);
  }
  return result + waits + "}\n";
}

}  // namespace ortrain
