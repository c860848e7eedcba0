#include "compiler/search/fill_waits.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <set>

#include "compiler/search/cost_model.h"
#include "compiler/search/tasks.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

// Fewer bytes of gradients are not worth an all-reduce while more are to come.
constexpr int64_t kLeastChunkBytes = kMiB;
// A kernel may outlast the wait that it fills by some factor, since the stream is then busy all the same. But it holds
// up the deep layers, whose gradients take the longest to travel, so each of these is tried.
constexpr std::array kOutlastings{4.0, 2.0, 1.0};

// Bytes of a gradient.
struct Slice {
  int task = 0;
  Range bytes;
};

// A task, or else an all-reduce of slices, at its time.
struct Slot {
  double begin = 0;
  double end = 0;
  int task = -1;
  std::vector<Slice> slices;
};

// Follows the lanes of one device, which stands for all.
class Timetable {
 public:
  Timetable(const Program& program, const std::vector<Task>& tasks, double most_outlasting)
      : tasks_(tasks),
        most_outlasting_(most_outlasting),
        ends_(tasks.size(), HUGE_VAL),
        unmet_(tasks.size()),
        dependants_(tasks.size()),
        sent_(tasks.size()) {
    std::vector<int> all(program.devices.size());
    std::iota(all.begin(), all.end(), 0);
    wire_ = all_reduce_wire(program.devices, all);
    for (int number = 0; number < std::ssize(tasks); ++number) {
      unmet_[number] = std::ssize(tasks[number].needs);
      for (int need : tasks[number].needs) dependants_[need].push_back(number);
      waits_ahead_ += wait_of(tasks[number]);
    }
  }

  std::vector<Slot> make() && {
    for (; reached_ < std::ssize(tasks_); ++reached_) {
      const Task& task = tasks_[reached_];
      if (!task.can_wait) {
        waits_ahead_ -= wait_of(task);
        place(reached_);
        continue;
      }
      if (task.lane == Lane::compute) backlog_ += task.seconds;
      if (unmet_[reached_] == 0) ready_.insert(reached_);
      // What is put off keeps its operands in memory, so no more is than the waits will take.
      while (backlog_ > waits_ahead_) {
        const auto oldest = std::ranges::find(ready_, Lane::compute, [&](int some) { return tasks_[some].lane; });
        if (oldest == ready_.end()) break;
        start(*oldest);
      }
    }
    while (!ready_.empty()) {
      const std::optional<int> task = most_pressing([](int) { return true; });
      if (task) {
        place(*task);
      } else if (!send_gradients(HUGE_VAL, kLeastChunkBytes)) {
        send_gradients(HUGE_VAL, 0);
      }
    }
    std::ranges::stable_sort(slots_, {}, &Slot::begin);
    return std::move(slots_);
  }

 private:
  double wait_of(const Task& task) const {
    if (task.is_gradient()) return static_cast<double>(task.gradient_bytes) / wire_.bytes_per_second;
    return !task.can_wait && (task.lane == Lane::copy || task.lane == Lane::collective) ? task.seconds : 0;
  }

  double& free_at(Lane lane) { return free_at_[static_cast<int>(lane)]; }

  double ready_at(int task) const {
    double ready = 0;
    for (int need : tasks_[task].needs) ready = std::max(ready, ends_[need]);
    return ready;
  }

  double earliest_begin(int task) { return std::max(ready_at(task), free_at(tasks_[task].lane)); }

  void settle(int task, double end) {
    ends_[task] = end;
    ready_.erase(task);
    for (int dependant : dependants_[task]) {
      if (--unmet_[dependant] == 0 && dependant <= reached_ && tasks_[dependant].can_wait) ready_.insert(dependant);
    }
  }

  void start(int number) {
    const Task& task = tasks_[number];
    const double begin = earliest_begin(number);
    slots_.push_back({begin, free_at(task.lane) = begin + task.seconds, number});
    if (task.can_wait && task.lane == Lane::compute) backlog_ -= task.seconds;
    settle(number, slots_.back().end);
  }

  // After all that it needs, and after whatever fits into its lane before it can start.
  void place(int number) {
    for (int need : tasks_[number].needs) {
      if (ends_[need] == HUGE_VAL) place(need);
    }
    // It may itself have filled a wait of those.
    if (ends_[number] != HUGE_VAL) return;
    ready_.erase(number);
    fill(tasks_[number].lane, ready_at(number));
    start(number);
  }

  // The larger a gradient, the sooner it must be on its way.
  template <typename Filter>
  std::optional<int> most_pressing(const Filter& admits) const {
    std::optional<int> best;
    for (int task : ready_) {
      if (tasks_[task].is_gradient() || !admits(task)) continue;
      if (!best || tasks_[task].gradient_bytes > tasks_[*best].gradient_bytes) best = task;
    }
    return best;
  }

  void fill(Lane lane, double until) {
    const auto fits = [&](int task) {
      if (tasks_[task].lane != lane) return false;
      const double room = until - earliest_begin(task);
      return room > 0 && tasks_[task].seconds <= room * (lane == Lane::compute ? most_outlasting_ : 1);
    };
    while (free_at(lane) < until) {
      if (const std::optional<int> task = most_pressing(fits)) {
        start(*task);
      } else if (lane != Lane::collective || !send_gradients(until, kLeastChunkBytes)) {
        return;
      }
    }
  }

  // As soon as `least` bytes are ready, or all of them if that is 0. Gives false if that many cannot arrive in time.
  bool send_gradients(double until, int64_t least) {
    std::vector<std::pair<double, int>> gradients;
    for (int task : ready_) {
      if (tasks_[task].is_gradient()) gradients.emplace_back(ready_at(task), task);
    }
    std::ranges::sort(gradients);
    Slot slot{free_at(Lane::collective)};
    int64_t bytes = 0;
    for (const auto& [ready, task] : gradients) {
      if (least > 0 && bytes >= least && ready > slot.begin) break;
      slot.begin = std::max(slot.begin, ready);
      const double room = (until - slot.begin - wire_.latency) * wire_.bytes_per_second - static_cast<double>(bytes);
      const int64_t left = tasks_[task].gradient_bytes - sent_[task];
      const int64_t taken = room >= static_cast<double>(left)
                                ? left
                                : static_cast<int64_t>(std::max(room, 0.0)) / kBufferAlignment * kBufferAlignment;
      if (taken > 0 || left == 0) slot.slices.push_back({task, {sent_[task], sent_[task] + taken}});
      bytes += taken;
      if (taken < left) break;
    }
    if (bytes < least) return false;
    slot.end = free_at(Lane::collective) = slot.begin + wire_.seconds(static_cast<double>(bytes));
    waits_ahead_ -= static_cast<double>(bytes) / wire_.bytes_per_second;
    for (const Slice& slice : slot.slices) {
      sent_[slice.task] = slice.bytes.end;
      if (slice.bytes.end == tasks_[slice.task].gradient_bytes) settle(slice.task, slot.end);
    }
    slots_.push_back(std::move(slot));
    return true;
  }

  const std::vector<Task>& tasks_;
  double most_outlasting_;
  Wire wire_;
  std::vector<Slot> slots_;
  std::array<double, kLaneCount> free_at_{};
  std::vector<double> ends_;    // By task; infinite until it is placed.
  std::vector<int64_t> unmet_;  // How many of its needs are not.
  std::vector<std::vector<int>> dependants_;
  std::vector<int64_t> sent_;  // Bytes of a gradient.
  int reached_ = 0;            // In the program's own order.
  std::set<int> ready_;        // Tasks that were put off, and whose needs are all placed.
  double backlog_ = 0;         // The time of the kernels that were put off.
  double waits_ahead_ = 0;     // And that of the transfers to come, which those could fill.
};

std::vector<Slot> shortest_timetable(const Program& program, const std::vector<Task>& tasks) {
  std::vector<std::vector<Slot>> tried;
  for (double outlasting : kOutlastings) tried.push_back(Timetable(program, tasks, outlasting).make());
  const auto end_of = [](const std::vector<Slot>& slots) {
    return std::ranges::max_element(slots, {}, &Slot::end)->end;
  };
  return std::move(*std::ranges::min_element(tried, {}, end_of));
}

void append_all_reduce(const Program& program, const std::vector<Task>& tasks, const std::vector<Slice>& slices,
                       std::vector<Instruction>& instructions) {
  for (size_t member = 0; member < program.devices.size() - program.twins.size(); ++member) {
    const auto original = [&](const Slice& slice) -> const Instruction& {
      return program.instructions[tasks[slice.task].instructions.begin + member];
    };
    auto& joined = std::get<AllReduce>(instructions.emplace_back(original(slices[0])).action);
    joined.tensors.clear();
    joined.spans.clear();
    for (const Slice& slice : slices) {
      const AllReduce& whole = *original(slice).as<AllReduce>();
      const Span& span = whole.spans[tasks[slice.task].tensor];
      joined.spans.push_back({span.buffer, span.offset + slice.bytes.begin, slice.bytes.size()});
      CollectiveTensor& tensor = joined.tensors.emplace_back(whole.tensors[tasks[slice.task].tensor]);
      tensor.count = slice.bytes.size() / size_of(tensor.dtype);
    }
  }
}

}  // namespace

std::vector<int> fill_waits(Program& program) {
  const std::vector<Task> tasks = tasks_of(program);
  const std::vector<Slot> slots = shortest_timetable(program, tasks);
  std::vector<Instruction> instructions;
  std::vector<int> ends;  // By slot.
  for (const Slot& slot : slots) {
    if (slot.task < 0) {
      append_all_reduce(program, tasks, slot.slices, instructions);
    } else {
      const auto [begin, end] = tasks[slot.task].instructions;
      std::move(program.instructions.begin() + begin, program.instructions.begin() + end,
                std::back_inserter(instructions));
    }
    ends.push_back(static_cast<int>(instructions.size()));
  }
  program.instructions = std::move(instructions);

  std::vector<int> runs_until;
  for (size_t number = 0; number < slots.size(); ++number) {
    const auto later =
        static_cast<size_t>(std::ranges::lower_bound(slots, slots[number].end, {}, &Slot::begin) - slots.begin());
    while (std::ssize(runs_until) < ends[number])
      runs_until.push_back(later > number + 1 ? ends[later - 1] - 1 : static_cast<int>(runs_until.size()));
  }
  return runs_until;
}

}  // namespace ortrain
