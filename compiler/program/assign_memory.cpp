#include "compiler/program/assign_memory.h"

#include <algorithm>
#include <numeric>

#include "compiler/program/consolidate.h"
#include "compiler/program/input_fills.h"

namespace ortrain {
namespace {

class BufferSharing {
 public:
  explicit BufferSharing(Program& program)
      : program_(program),
        commit_(commit_point(program, input_fills(program))),
        accessed_(accessed_during(program)),
        merged_into_(program.buffers.size()) {
    std::iota(merged_into_.begin(), merged_into_.end(), 0);
  }

  void run() {
    // Variables go first: a new weight that took over its gradient's memory would have to be copied home.
    std::vector<bool> dropped(program_.instructions.size());
    for (int index = 0; index < std::ssize(dropped); ++index) dropped[index] = computes_in_place(index);
    for (int index = 0; index < std::ssize(dropped); ++index) overwrite_inputs(index);
    std::vector<Instruction> remaining;
    remaining.reserve(dropped.size());
    for (size_t index = 0; index < dropped.size(); ++index) {
      if (dropped[index]) continue;
      remaining.push_back(std::move(program_.instructions[index]));
      for_each_span(remaining.back(), [&](Span& span, Access) { span.buffer = merged_into_[span.buffer]; });
    }
    program_.instructions = std::move(remaining);
  }

 private:
  bool is_whole(const Span& span) const { return span.bytes > 0 && span.bytes == program_.buffers[span.buffer].bytes; }

  void merge(int later, int earlier) {
    merged_into_[later] = earlier;
    accessed_[earlier].last = accessed_[later].last;
  }

  // Whether the launch may write `output` over `buffer`, however often it reads that.
  bool may_overwrite(const Launch& launch, int output, int buffer) const {
    for (int input = 0; input < std::ssize(launch.inputs); ++input) {
      const Span& span = launch.inputs[input];
      if (span.bytes == 0 || merged_into_[span.buffer] != buffer) continue;
      const bool allowed =
          input < 64 ? ((launch.may_overwrite[output] >> input) & 1) != 0 : launch.op->may_overwrite(output, input);
      if (!allowed || !is_whole(span)) return false;
    }
    return true;
  }

  // Whether the instruction is a copy into a variable that its source can simply be.
  bool computes_in_place(int index) {
    const auto* copy = program_.instructions[index].as<Copy>();
    if (copy == nullptr || program_.instructions[index].lane != Lane::compute) return false;
    if (!is_whole(copy->source) || !is_whole(copy->target)) return false;
    const int variable = copy->target.buffer;
    const int result = copy->source.buffer;
    if (!program_.buffers[variable].persistent || program_.buffers[result].persistent ||
        merged_into_[result] != result) {
      return false;
    }
    const int made_at = accessed_[result].first;
    const int last_read = last_read_of(variable);
    if (last_read > made_at || made_at < commit_) return false;
    if (last_read == made_at) {
      const auto* launch = program_.instructions[made_at].as<Launch>();
      if (launch == nullptr) return false;
      const auto output = std::ranges::find(launch->outputs, copy->source) - launch->outputs.begin();
      if (output == std::ssize(launch->outputs) || !may_overwrite(*launch, static_cast<int>(output), variable))
        return false;
    }
    merge(result, variable);
    return true;
  }

  int last_read_of(int buffer) {
    if (last_read_.empty()) {
      last_read_.assign(program_.buffers.size(), -1);
      for (int index = 0; index < std::ssize(program_.instructions); ++index) {
        for_each_span(program_.instructions[index], [&](Span& span, Access access) {
          if (access == Access::read) last_read_[span.buffer] = index;
        });
      }
    }
    return last_read_[buffer];
  }

  void overwrite_inputs(int index) {
    const auto* launch = program_.instructions[index].as<Launch>();
    if (launch == nullptr) return;
    std::vector<int> taken;
    for (int output = 0; output < std::ssize(launch->outputs); ++output) {
      const Span& written = launch->outputs[output];
      if (!is_whole(written) || merged_into_[written.buffer] != written.buffer ||
          accessed_[written.buffer].first != index || program_.buffers[written.buffer].persistent) {
        continue;
      }
      for (const Span& read : launch->inputs) {
        if (read.bytes != written.bytes) continue;
        const int buffer = merged_into_[read.buffer];
        if (program_.buffers[buffer].persistent || accessed_[buffer].last != index ||
            std::ranges::count(taken, buffer) > 0 || !may_overwrite(*launch, output, buffer)) {
          continue;
        }
        merge(written.buffer, buffer);
        taken.push_back(buffer);
        break;
      }
    }
  }

  Program& program_;
  int commit_;
  std::vector<Lifetime> accessed_;
  std::vector<int> last_read_;
  std::vector<int> merged_into_;
};

// Ranges that touch are kept as one.
class RangeSet {
 public:
  void add(Range range) {
    auto first = std::ranges::lower_bound(ranges_, range.begin, {}, &Range::end);
    auto last = first;
    for (; last != ranges_.end() && last->begin <= range.end; ++last)
      range = {std::min(range.begin, last->begin), std::max(range.end, last->end)};
    ranges_.insert(ranges_.erase(first, last), range);
  }

  // The least offset from `from` on at which the bytes miss every range.
  int64_t first_gap(int64_t from, int64_t bytes) const {
    auto next = std::ranges::upper_bound(ranges_, from, {}, &Range::end);
    for (; next != ranges_.end() && next->begin < from + bytes; ++next) from = next->end;
    return from;
  }

 private:
  std::vector<Range> ranges_;  // Ascending.
};

// Places buffers one by one at the lowest offset that is free throughout their lives.
class Arena {
 public:
  int64_t place(int64_t bytes, Lifetime lifetime, int instructions) {
    std::vector<Period*> covered;
    std::vector<Period*> touched;
    collect(all_, {0, instructions}, {lifetime.first, lifetime.last + 1}, covered, touched);
    int64_t offset = floor_;
    for (int64_t tried = -1; tried != offset;) {
      tried = offset;
      for (const Period* period : covered) offset = period->ever.first_gap(offset, bytes);
      for (const Period* period : touched) offset = period->throughout.first_gap(offset, bytes);
    }
    const Range taken{offset, offset + bytes};
    for (Period* period : touched) period->ever.add(taken);
    for (Period* period : covered) {
      period->ever.add(taken);
      period->throughout.add(taken);
    }
    size_ = std::max(size_, taken.end);
    return offset;
  }

  // All of these come before any other.
  int64_t place_for_good(int64_t bytes) {
    size_ = floor_ += bytes;
    return floor_ - bytes;
  }

  int64_t size() const { return size_; }

 private:
  // What is taken during some instructions, apart from what the periods that hold this one have `throughout`. A deep
  // network has thousands of buffers alive at once, but they lie side by side, and so make few ranges.
  struct Period {
    RangeSet ever;
    RangeSet throughout;
    std::vector<Period> halves;
  };

  // The largest periods that lie within a life, and those that hold them.
  static void collect(Period& period, Range during, Range life, std::vector<Period*>& covered,
                      std::vector<Period*>& touched) {
    const Range common = intersect(during, life);
    if (common.empty()) return;
    if (common == during) return covered.push_back(&period);
    touched.push_back(&period);
    period.halves.resize(2);
    const int64_t middle = (during.begin + during.end) / 2;
    collect(period.halves[0], {during.begin, middle}, life, covered, touched);
    collect(period.halves[1], {middle, during.end}, life, covered, touched);
  }

  Period all_;
  int64_t floor_ = 0;
  int64_t size_ = 0;
};

}  // namespace

void share_buffers(Program& program) {
  gather_inputs_and_outputs(program);
  BufferSharing(program).run();
}

void assign_memory(Program& program, const std::vector<int>& runs_until) {
  std::vector<Lifetime> alive = lifetimes(program);
  for (size_t index = 0; index < runs_until.size(); ++index) {
    for_each_span(program.instructions[index], [&](const Span& span, Access) {
      alive[span.buffer].last = std::max(alive[span.buffer].last, runs_until[index]);
    });
  }
  std::vector<int> order(program.buffers.size());
  std::iota(order.begin(), order.end(), 0);
  // The largest first, since small buffers fill the gaps that large ones leave.
  std::ranges::stable_sort(order, {}, [&](int index) {
    const Buffer& buffer = program.buffers[index];
    return buffer.persistent ? INT64_MIN : -buffer.bytes;
  });
  const auto instructions = static_cast<int>(program.instructions.size());
  std::vector<std::array<Arena, kTierCount>> arenas(program.devices.size());
  for (int index : order) {
    Buffer& buffer = program.buffers[index];
    Arena& arena = arenas[buffer.device][static_cast<int>(buffer.tier)];
    const int64_t bytes = round_up(buffer.bytes, kBufferAlignment);
    if (!alive[index].is_used()) continue;
    buffer.offset = buffer.persistent ? arena.place_for_good(bytes) : arena.place(bytes, alive[index], instructions);
  }
  program.arena_bytes.clear();
  for (const auto& tiers : arenas) program.arena_bytes.push_back({tiers[0].size(), tiers[1].size(), tiers[2].size()});
  for (const auto& [twin, lowered] : program.twins) program.arena_bytes[twin] = program.arena_bytes[lowered];
}

}  // namespace ortrain
