// How the library tells its caller what is going on. It prints nothing itself.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "compiler/search/plan.h"
#include "training/step/metrics.h"

namespace ortrain {

// Steps and epochs count from 1 here.
struct StepRecord {
  int64_t step = 0;
  int64_t epoch = 0;
  double loss = 0;  // Before the update.
  double learning_rate = 0;
  int64_t samples = 0;
  double seconds = 0;
};

// A run's last epoch may be cut short. If the run is then resumed, the epoch is recorded again.
struct EpochRecord {
  int64_t epoch = 0;
  int64_t step = 0;
  double learning_rate = 0;
  double seconds = 0;  // Of its steps, without validation.
  Scores training;
  std::optional<Scores> validation;
  bool best = false;  // No earlier validation was as good.
};

struct RunStart {
  int64_t steps_done = 0;  // By earlier sittings of a resumed run.
  // These are 0 where an iterable does not tell.
  int64_t total_steps = 0;
  int64_t total_epochs = 0;
  int64_t steps_per_epoch = 0;
  int64_t batch = 0;
  int64_t training_samples = 0;
  int64_t validation_samples = 0;
  bool validates = false;
  std::vector<std::string> class_names;  // One for each of Scores::classes, if the targets are masks.
  bool has_background_channel = false;
  std::string hardware;  // The first device's model.
  Precision precision = Precision::fp32;
  Plan plan;                          // Of the largest batch.
  std::vector<EpochRecord> history;   // Of earlier sittings.
  std::vector<std::string> held_out;  // What --val-split or --folds has taken from the training data.
};

// All calls come from the thread that called the library. What they throw ends that call.
class Observer {
 public:
  virtual ~Observer() = default;

  virtual void note(const std::string& /*message*/) {}
  virtual void warn(const std::string& /*message*/) {}
  // Of work other than training steps: "evaluating", "predicting", "optimizing".
  virtual void progress(const std::string& /*activity*/, int64_t /*done*/, int64_t /*total*/) {}

  // Among several processes, all but the first hear this and nothing more.
  virtual void steps_back() {}

  // All is open and planned. From now on there may be something to save, and wants_stop() is asked.
  virtual void work_begins() {}
  // For work that has steps but no epochs.
  virtual void expect_steps(int64_t /*total*/) {}
  virtual void run_started(const RunStart& /*start*/) {}
  virtual void step_ended(const StepRecord& /*step*/) {}
  virtual void epoch_ended(const EpochRecord& /*epoch*/) {}

  // Whether it may look at the weights when it hears of those. No later step has then begun.
  virtual bool looks_at_steps() const { return false; }
  virtual bool looks_at_epochs() const { return false; }

  // Asked between steps. Training and optimizing then save and return; other work throws Interrupted.
  virtual bool wants_stop() { return false; }
};

class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("interrupted") {}
};

}  // namespace ortrain
