// A job's steps, by the shapes that they are for.
#pragma once

#include <algorithm>
#include <deque>

#include "compiler/program/loop.h"
#include "jobs/demands.h"

namespace ortrain {

// `Key` has the shapes of the model's `inputs`.
template <typename Key>
class StepCache {
 public:
  StepCache(Engine& engine, std::function<Graph(const Key&)> build, bool quiet = false,
            std::vector<int64_t> memory = {})
      : engine_(engine), build_(std::move(build)), quiet_(quiet), memory_(std::move(memory)) {}

  // Throws an Error if the step does not fit.
  Step get(const Key& key) {
    Step step = planned(key);
    require_fit(step.plan);
    return step;
  }

  // So that a size which does not fit is an error before any work. Gives the plan of the largest.
  Plan plan_ahead(const std::vector<Key>& keys, bool all, Demands& demands) {
    std::vector<Shape> shapes;
    for (const Key& key : keys) shapes.push_back(key.inputs.front());
    const std::vector<size_t> chosen = worth_planning(shapes, all);
    Plan largest;
    for (const size_t index : chosen) {
      if (engine_.is_alone() && engine_.observer().wants_stop()) throw Interrupted();
      const Plan plan = planned(keys[index]).plan;
      demands.add(plan);
      if (index == chosen.front()) largest = plan;
    }
    return largest;
  }

 private:
  // Sizes come round in turn, so once the cache is full, dropping the oldest would drop the one that is wanted next.
  const Step& planned(const Key& key) {
    const auto found = std::ranges::find(steps_, key, &std::pair<Key, Step>::first);
    if (found != steps_.end()) return found->second;
    Step step = engine_.compile(build_(key), quiet_ || !steps_.empty(), memory_);
    if (instructions_ > kMostInstructions) {
      instructions_ -= count_instructions(*steps_.back().second.plan.program);
      steps_.pop_back();
    }
    instructions_ += count_instructions(*step.plan.program);
    return steps_.emplace_back(key, std::move(step)).second;
  }

  // About a thousand sizes of a U-Net's step. Of one in tiles it is fewer, but that takes longer to run than to plan.
  static constexpr size_t kMostInstructions = 300'000;

  Engine& engine_;
  std::function<Graph(const Key&)> build_;
  bool quiet_;
  std::vector<int64_t> memory_;
  std::deque<std::pair<Key, Step>> steps_;
  size_t instructions_ = 0;
};

}  // namespace ortrain
