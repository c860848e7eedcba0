// Loss and metrics over a data set, with no update.
#pragma once

#include "jobs/sliding_window.h"
#include "jobs/usage.h"

namespace ortrain {

// Keeps its plans, for validating again and again. The recipe and the usage must outlive it.
class Evaluator {
 public:
  // Plans its sizes at once, and adds them to the demands.
  Evaluator(Engine& engine, OpenData data, const Recipe& recipe, const Usage& usage, Demands& demands);

  // With the engine's present weights. Validation goes on to its end; other work throws Interrupted if asked to stop.
  Scores run();

 private:
  // Samples of one size, with their targets as the files have them.
  struct Group {
    std::vector<data::Sample> samples;
    std::vector<std::string> names;
    SharedInputs shared;
    bool is_resampled = false;
    std::optional<Frame> window;
  };

  std::vector<std::vector<int64_t>> groups_of(const data::Dataset& pairs) const;
  Group load(const Examples& examples, const std::vector<int64_t>& indices) const;
  Batch batch_of(const Group& group) const;
  SlidingWindow slider_for(const Group& group, size_t member) const;
  void for_each_group(const std::function<void(Group)>& visit) const;
  NamedTensors finish(const PendingRun& run, const std::string& name) const;
  Tally score_by_windows(const Group& group, size_t member);

  Engine& engine_;
  OpenData data_;
  const Recipe& recipe_;
  const Usage& usage_;
  bool validates_;
  Detail detail_;
  StepCache<BatchShape> steps_;
  StepCache<InferenceShape> window_steps_;
  StepCache<BatchShape> scoring_steps_;
};

}  // namespace ortrain
