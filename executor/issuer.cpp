#include "executor/issuer.h"

#include <algorithm>

#include "runtime/error.h"

namespace ortrain {

Issuer::Issuer(Backend& backend, const Arenas& arenas)
    : backend_(backend), arenas_(arenas), streams_(backend.devices().size() * kLaneCount) {}

Issuer::~Issuer() {
  // Work that is still queued uses the events and the arenas. Its errors have been reported, or no longer matter.
  for (const std::unique_ptr<Stream>& stream : streams_) {
    try {
      if (stream) stream->synchronize();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
  }
}

void Issuer::reset() {
  fresh_ = true;
  events_.clear();
  const Program* program = arenas_.program();
  if (program == nullptr) return;
  events_.resize(program->instructions.size());
  for (const Instruction& instruction : program->instructions) {
    if (!arenas_.is_own(instruction.device)) continue;
    if (std::unique_ptr<Stream>& stream = streams_[instruction.stream()]; !stream) {
      stream = instruction.lane == Lane::collective ? backend_.make_urgent_stream(instruction.device)
                                                    : backend_.make_stream(instruction.device);
    }
    for (const auto* waits : {&instruction.waits, &instruction.waits_for_previous_run}) {
      for (int other : *waits) {
        if (!events_[other]) events_[other] = backend_.make_event(program->instructions[other].device, false);
      }
    }
  }
}

Stream& Issuer::stream(const Instruction& instruction) { return *streams_[instruction.stream()]; }

void Issuer::enqueue_copy(Stream& stream, const Copy& copy) {
  const Buffer& source = arenas_.program()->buffers[copy.source.buffer];
  const Buffer& target = arenas_.program()->buffers[copy.target.buffer];
  const int64_t bytes = copy.source.bytes;
  if (source.tier == Tier::disk) {
    stream.call([&file = arenas_.disk(source.device), offset = source.offset + copy.source.offset,
                 data = arenas_.address(copy.target), bytes] { file.read(offset, data, bytes); });
  } else if (target.tier == Tier::disk) {
    stream.call([&file = arenas_.disk(target.device), offset = target.offset + copy.target.offset,
                 data = arenas_.address(copy.source), bytes] { file.write(offset, data, bytes); });
  } else {
    const auto place = [&](const Buffer& buffer) {
      return buffer.tier == Tier::device ? arenas_.local_number(buffer.device) : kHost;
    };
    stream.copy(arenas_.address(copy.target), place(target), arenas_.address(copy.source), place(source), bytes);
  }
}

void Issuer::enqueue(const Instruction& instruction, const Feed& feed) {
  if (const auto* launch = instruction.as<Launch>()) {
    KernelArguments arguments{
        .workspace = arenas_.address(launch->workspace), .kept = arenas_.address(launch->kept), .fresh = fresh_};
    for (const Span& span : launch->inputs) arguments.inputs.push_back(arenas_.address(span));
    for (const Span& span : launch->outputs) arguments.outputs.push_back(arenas_.address(span));
    launch->kernel->launch(stream(instruction), arguments, instruction.layer);
  } else if (const auto* copy = instruction.as<Copy>()) {
    enqueue_copy(stream(instruction), *copy);
  } else if (const auto* input = instruction.as<ReadInput>()) {
    stream(instruction).call([&feed, input, data = arenas_.address(input->target)] {
      feed.read(input->name, input->region, data);
    });
  } else if (const auto* output = instruction.as<WriteOutput>(); feed.write) {
    stream(instruction).call([&feed, output, data = arenas_.address(output->source)] {
      feed.write(output->name, output->region, data);
    });
  }
}

void Issuer::enqueue_collective(int first) {
  const Program& program = *arenas_.program();
  std::vector<CollectiveMember> members;
  std::vector<Transfer> transfers;
  for (int index = first; index < first + program.issued_together(first); ++index) {
    const Instruction& instruction = program.instructions[index];
    members.push_back({instruction.device});
    if (!arenas_.is_own(instruction.device)) continue;
    members.back().stream = &stream(instruction);
    if (const auto* all_reduce = instruction.as<AllReduce>()) {
      for (const Span& span : all_reduce->spans) members.back().tensors.push_back(arenas_.address(span));
      continue;
    }
    const Exchange& exchange = *instruction.as<Exchange>();
    for (const bool sends : {false, true}) {
      for (const auto& [peer, span] : sends ? exchange.sends : exchange.receives) {
        transfers.push_back({instruction.device, peer, sends, &stream(instruction), arenas_.address(span), span.bytes});
      }
    }
  }
  if (const auto* all_reduce = program.instructions[first].as<AllReduce>()) {
    backend_.all_reduce(all_reduce->tensors, members);
  } else {
    backend_.exchange(transfers);
  }
}

// With `marks`, records a timed event before and after each instruction.
void Issuer::issue_group(int first, const Feed& feed, Events* marks) {
  const Program& program = *arenas_.program();
  std::vector<int> own;
  for (int index = first; index < first + program.issued_together(first); ++index) {
    if (arenas_.is_own(program.instructions[index].device)) own.push_back(index);
  }
  const auto mark = [&](int index, int side) {
    if (marks == nullptr) return;
    std::unique_ptr<Event>& event = (*marks)[2 * index + side] =
        backend_.make_event(program.instructions[index].device, true);
    stream(program.instructions[index]).record(*event);
  };
  for (int index : own) {
    const Instruction& instruction = program.instructions[index];
    // An event of the run before that this run has recorded again only makes the wait a little longer.
    for (int other : instruction.waits_for_previous_run) stream(instruction).wait(*events_[other]);
    for (int other : instruction.waits) stream(instruction).wait(*events_[other]);
    mark(index, 0);
  }
  if (own.empty()) return;
  program.instructions[first].collective() != nullptr ? enqueue_collective(first)
                                                      : enqueue(program.instructions[first], feed);
  for (int index : own) {
    mark(index, 1);
    if (events_[index]) stream(program.instructions[index]).record(*events_[index]);
  }
}

Issuer::Events Issuer::end_of_run() {
  fresh_ = false;
  Events ends;
  for (int index = 0; index < std::ssize(streams_); ++index) {
    if (!streams_[index]) continue;
    ends.push_back(backend_.make_event(index / kLaneCount, false));
    streams_[index]->record(*ends.back());
  }
  return ends;
}

Issuer::Events Issuer::issue(const Feed& feed) {
  const Program& program = *arenas_.program();
  for (int first = 0; first < std::ssize(program.instructions); first += program.issued_together(first)) {
    issue_group(first, feed, nullptr);
  }
  return end_of_run();
}

std::vector<Timing> Issuer::run_timed(const Feed& feed) {
  const Program& program = *arenas_.program();
  // Times can only be compared within a device, so each has its own origin, which all its streams wait for.
  Events origins(program.devices.size());
  for (int index = 0; index < std::ssize(streams_); ++index) {
    std::unique_ptr<Event>& origin = origins[index / kLaneCount];
    if (streams_[index] && origin) streams_[index]->wait(*origin);
    if (!streams_[index] || origin) continue;
    origin = backend_.make_event(index / kLaneCount, true);
    streams_[index]->record(*origin);
  }
  Events marks(2 * program.instructions.size());
  for (int first = 0; first < std::ssize(program.instructions); first += program.issued_together(first)) {
    issue_group(first, feed, &marks);
  }
  for (const std::unique_ptr<Event>& end : end_of_run()) end->synchronize();

  std::vector<Timing> timings(program.instructions.size());
  for (size_t index = 0; index < timings.size(); ++index) {
    if (!marks[2 * index]) continue;
    const Event& origin = *origins[program.instructions[index].device];
    timings[index] = {marks[2 * index]->seconds_since(origin), marks[2 * index + 1]->seconds_since(origin)};
  }
  return timings;
}

}  // namespace ortrain
