#include "compiler/search/tasks.h"

#include <algorithm>
#include <climits>
#include <span>
#include <utility>

#include "compiler/search/cost_model.h"

namespace ortrain {
namespace {

std::span<const Instruction> instructions_of(const Program& program, const Task& task) {
  return std::span(program.instructions).subspan(task.instructions.begin, task.instructions.size());
}

// Lowering goes through the devices in ascending order for each step.
std::vector<Task> cut_into_tasks(const Program& program) {
  std::vector<Task> tasks;
  for (int first = 0; first < std::ssize(program.instructions);) {
    const Instruction& leader = program.instructions[first];
    const auto goes_on = [&](int index) {
      const Instruction& next = program.instructions[index];
      return leader.collective() == nullptr && next.collective() == nullptr && next.lane == leader.lane &&
             next.layer == leader.layer && next.device >= program.instructions[index - 1].device;
    };
    int end = first + program.issued_together(first);
    while (end < std::ssize(program.instructions) && goes_on(end)) ++end;
    Task& task = tasks.emplace_back(Task{{first, end}, leader.lane});
    std::vector<double> by_device(program.devices.size());
    // Input is uploaded during the run before.
    for (const Instruction& each : instructions_of(program, task))
      by_device[each.device] += each.as<ReadInput>() != nullptr ? 0 : seconds_of(program, each);
    task.seconds = std::ranges::max(by_device);
    first = end;
  }
  return tasks;
}

void find_needs(const Program& program, std::vector<Task>& tasks) {
  std::vector<int> writers(program.buffers.size(), -1);
  std::vector<std::vector<int>> readers(program.buffers.size());
  for (int number = 0; number < std::ssize(tasks); ++number) {
    std::vector<int> needs;
    const auto touch = [&](const Span& span, Access access) {
      needs.push_back(writers[span.buffer]);
      if (access == Access::read) return readers[span.buffer].push_back(number);
      std::ranges::copy(std::exchange(readers[span.buffer], {}), std::back_inserter(needs));
      writers[span.buffer] = number;
    };
    Task& task = tasks[number];
    for (const Instruction& each : instructions_of(program, task))
      task.is_gradient() ? touch(each.as<AllReduce>()->spans[task.tensor], Access::update) : for_each_span(each, touch);
    std::erase_if(needs, [&](int other) { return other < 0 || other == number; });
    std::ranges::sort(needs);
    task.needs.assign(needs.begin(), std::ranges::unique(needs).begin());
  }
}

// The op of a layer's own work, as against what goes on around that. Null if the task has none.
const Op* heavy_op(const Program& program, const Task& task) {
  for (const Instruction& each : instructions_of(program, task)) {
    const auto* launch = each.as<Launch>();
    if (launch != nullptr && !launch->op->is_cheap()) return launch->op.get();
  }
  return nullptr;
}

// By task: the first of the marked ones that depends on it, or INT_MAX.
std::vector<int> first_dependants(const std::vector<Task>& tasks, const std::vector<bool>& marked) {
  std::vector<int> firsts(tasks.size(), INT_MAX);
  for (int number = static_cast<int>(tasks.size()) - 1; number >= 0; --number) {
    for (int need : tasks[number].needs)
      firsts[need] = std::min(firsts[need], marked[number] ? number : firsts[number]);
  }
  return firsts;
}

std::vector<int> first_heavy_dependants(const Program& program, const std::vector<Task>& tasks) {
  std::vector<bool> heavy;
  for (const Task& task : tasks) heavy.push_back(heavy_op(program, task) != nullptr);
  return first_dependants(tasks, heavy);
}

// The heavy tasks that lead to those of other ops: the layers, forward and backward, without their weight gradients.
std::vector<bool> spine_of(const Program& program, const std::vector<Task>& tasks) {
  const std::vector<int> next = first_heavy_dependants(program, tasks);
  std::vector<bool> spine(tasks.size());
  for (size_t number = tasks.size(); number-- > 0;) {
    const Op* op = heavy_op(program, tasks[number]);
    if (op != nullptr && next[number] != INT_MAX)
      spine[number] = spine[next[number]] || heavy_op(program, tasks[next[number]]) != op;
  }
  return spine;
}

std::vector<Task> with_gradients_apart(const Program& program, const std::vector<Task>& tasks) {
  const std::vector<int> awaited_by = first_heavy_dependants(program, tasks);
  std::vector<Task> result;
  for (size_t number = 0; number < tasks.size(); ++number) {
    const auto* all_reduce = instructions_of(program, tasks[number])[0].as<AllReduce>();
    if (all_reduce == nullptr || awaited_by[number] != INT_MAX ||
        all_reduce->members().size() < program.devices.size()) {
      result.push_back(tasks[number]);
      continue;
    }
    for (int tensor = 0; tensor < std::ssize(all_reduce->spans); ++tensor) {
      result.push_back({.instructions = tasks[number].instructions,
                        .lane = tasks[number].lane,
                        .tensor = tensor,
                        .gradient_bytes = all_reduce->spans[tensor].bytes});
    }
  }
  return result;
}

// A task can wait if the spine's next does not need it. After the last, only weight gradients can.
void mark_what_can_wait(const Program& program, std::vector<Task>& tasks) {
  const std::vector<bool> spine = spine_of(program, tasks);
  const std::vector<int> needed_by = first_dependants(tasks, spine);
  for (int number = static_cast<int>(tasks.size()) - 1, next = INT_MAX; number >= 0; --number) {
    Task& task = tasks[number];
    // Input must be read before any variable is written.
    const bool reads_input = std::ranges::any_of(
        instructions_of(program, task), [](const Instruction& each) { return each.as<ReadInput>() != nullptr; });
    const bool makes_gradient = task.gradient_bytes > 0 && heavy_op(program, task) != nullptr;
    task.can_wait = !spine[number] && !reads_input && (needed_by[number] > next || makes_gradient);
    if (spine[number]) next = number;
    for (int need : task.needs) {
      if (needed_by[need] == INT_MAX && !tasks[need].is_gradient())
        tasks[need].gradient_bytes = std::max(tasks[need].gradient_bytes, task.gradient_bytes);
    }
  }
  std::vector<bool> follows_gradient;
  for (Task& task : tasks) {
    follows_gradient.push_back(task.is_gradient() || std::ranges::any_of(task.needs, [&](int need) -> bool {
                                 return follows_gradient[need];
                               }));
    task.can_wait = task.can_wait || follows_gradient.back();
  }
}

}  // namespace

std::vector<Task> tasks_of(const Program& program) {
  std::vector<Task> tasks = cut_into_tasks(program);
  find_needs(program, tasks);
  tasks = with_gradients_apart(program, tasks);
  find_needs(program, tasks);
  mark_what_can_wait(program, tasks);
  return tasks;
}

}  // namespace ortrain
