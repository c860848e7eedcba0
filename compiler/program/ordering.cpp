#include "compiler/program/ordering.h"

#include <algorithm>

namespace ortrain {

VectorClocks::VectorClocks(const Program& program)
    : program_(program),
      known_(2 * program.instructions.size()),
      latest_(program.stream_count(), std::make_shared<Clock>(program.stream_count(), -1)) {}

void VectorClocks::begin(int step) { known_[step] = latest_[stream_of(step)]; }

void VectorClocks::wait(int step, int earlier) {
  // A clock that only this step and its stream hold can change in place.
  if (known_[step].use_count() > 2) known_[step] = latest_[stream_of(step)] = std::make_shared<Clock>(*known_[step]);
  Clock& clock = *known_[step];
  const Clock& other = *known_[earlier];
  for (size_t stream = 0; stream < clock.size(); ++stream) clock[stream] = std::max(clock[stream], other[stream]);
  clock[stream_of(earlier)] = std::max(clock[stream_of(earlier)], earlier);
}

AccessHistory::AccessHistory(const Program& program)
    : program_(program), arenas_(program.devices.size() * kTierCount, Segments{{0, {.end = INT64_MAX}}}) {
  const auto fill = [&](int buffer) {
    access(-1, {buffer, 0, program.buffers[buffer].bytes}, Access::write, [](const Segment&) {});
  };
  for (const VariableSlot& variable : program.variables) std::ranges::for_each(variable.buffers, fill);
  for (const ConstantSlot& constant : program.constants) fill(constant.buffer);
}

AccessHistory::Segments::iterator AccessHistory::split(Segments& segments, int64_t at) {
  const auto holder = std::prev(segments.upper_bound(at));
  if (holder->first == at) return holder;
  const auto upper = segments.emplace_hint(std::next(holder), at, holder->second);
  holder->second.end = at;
  return upper;
}

void AccessHistory::access(int step, const Span& span, Access kind, const std::function<void(const Segment&)>& show) {
  const Buffer& buffer = program_.buffers[span.buffer];
  Segments& segments = arenas_[buffer.device * kTierCount + static_cast<int>(buffer.tier)];
  const int64_t begin = buffer.offset + span.offset;
  const auto first = split(segments, begin);
  const auto last = split(segments, begin + span.bytes);
  const auto stream_of = [&](int some) { return program_.instructions[some % program_.instructions.size()].stream(); };
  for (auto entry = first; entry != last; ++entry) {
    show(entry->second);
    if (kind != Access::read) continue;
    std::erase_if(entry->second.readers, [&](int reader) { return stream_of(reader) == stream_of(step); });
    entry->second.readers.push_back(step);
  }
  if (kind == Access::read) return;
  segments.erase(std::next(first), last);
  first->second = {begin + span.bytes, step, span.buffer};
}

}  // namespace ortrain
