#include "executor/lanes.h"

#include <algorithm>

namespace ortrain {

Lanes::Lanes(Backend& backend, const Arenas& arenas)
    : backend_(backend), arenas_(arenas), streams_(backend.devices().size() * kLaneCount) {}

void Lanes::open(const Itinerary& itinerary) {
  for (const Dispatch& dispatch : itinerary.dispatches) {
    const int device = dispatch.device();
    if (!arenas_.is_own(device)) continue;
    for (const Lane lane : {Lane::compute, static_cast<Lane>(dispatch.stream % kLaneCount)}) {
      std::unique_ptr<Stream>& stream = streams_[device * kLaneCount + static_cast<int>(lane)];
      if (!stream)
        stream = lane == Lane::collective ? backend_.make_urgent_stream(device) : backend_.make_stream(device);
    }
  }
}

void Lanes::settle() const {
  for (const std::unique_ptr<Stream>& stream : streams_) {
    if (stream) stream->synchronize();
  }
}

void Lanes::drain() const {
  for (const std::unique_ptr<Stream>& stream : streams_) {
    try {
      if (stream) stream->synchronize();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    }
  }
}

void Lanes::enqueue_copy(Stream& stream, const Copy& copy) const {
  const Buffer& source = arenas_.program()->buffers[copy.source.buffer];
  const Buffer& target = arenas_.program()->buffers[copy.target.buffer];
  const auto place = [&](const Buffer& buffer) {
    return buffer.tier == Tier::device ? arenas_.local_number(buffer.device) : kHost;
  };
  stream.copy(arenas_.address(copy.target), place(target), arenas_.address(copy.source), place(source),
              copy.source.bytes);
}

void Lanes::enqueue(const Instruction& instruction, bool fresh) const {
  if (const auto* copy = instruction.as<Copy>()) return enqueue_copy(at(instruction.stream()), *copy);
  const Launch& launch = *instruction.as<Launch>();
  KernelArguments arguments{
      .workspace = arenas_.address(launch.workspace), .kept = arenas_.address(launch.kept), .fresh = fresh};
  for (const Span& span : launch.inputs) arguments.inputs.push_back(arenas_.address(span));
  for (const Span& span : launch.outputs) arguments.outputs.push_back(arenas_.address(span));
  launch.kernel->launch(at(instruction.stream()), arguments, instruction.layer);
}

void Lanes::enqueue_collective(int first, const std::vector<int>& own) const {
  const Program& program = *arenas_.program();
  std::vector<CollectiveMember> members;
  std::vector<Transfer> transfers;
  for (int index = first; index < first + program.issued_together(first); ++index) {
    const Instruction& instruction = program.instructions[index];
    members.push_back({instruction.device});
    if (std::ranges::count(own, index) == 0) continue;
    Stream* stream = members.back().stream = &at(instruction.stream());
    if (const auto* all_reduce = instruction.as<AllReduce>()) {
      for (const Span& span : all_reduce->spans) members.back().tensors.push_back(arenas_.address(span));
      continue;
    }
    const Exchange& exchange = *instruction.as<Exchange>();
    for (const bool sends : {false, true}) {
      for (const auto& [peer, span] : sends ? exchange.sends : exchange.receives) {
        transfers.push_back({instruction.device, peer, sends, stream, arenas_.address(span), span.bytes});
      }
    }
  }
  if (const auto* all_reduce = program.instructions[first].as<AllReduce>()) {
    backend_.all_reduce(all_reduce->tensors, members);
  } else {
    backend_.exchange(transfers);
  }
}

}  // namespace ortrain
