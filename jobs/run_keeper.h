// What a training run keeps: its checkpoints, its last and its best model, its options and its report.
#pragma once

#include "jobs/engine.h"
#include "training/report/run_report.h"
#include "training/run/saved_run.h"

namespace ortrain {

// Of a folder that holds a checkpoint, of any version. Its recipe is in today's spelling.
SavedRun read_saved_run(const std::filesystem::path& folder);

// Whether there is a run to resume, and the recipe says to.
bool resumes(const Recipe& recipe);
// Throws an Error if the recipe's folder cannot take the run.
void require_free_to_write(const Recipe& recipe);
// Throws an Error if what may not change has changed since the run that it resumes. The observer hears what else has.
void require_resumable(const Recipe& recipe, const Facts& facts, Engine& engine);

// Without a folder nothing is written. All processes make the same calls.
class RunKeeper {
 public:
  // Takes the folder. If the run is resumed, sets the engine's variables. `validate` gives the present weights' cost.
  RunKeeper(const Recipe& recipe, Facts facts, Engine& engine, std::function<double()> validate);

  // Where the run begins.
  const Progress& start() const { return start_; }
  void begin(const RunStart& start, std::optional<Previewer> previewer);
  // Null where there is none to write.
  RunReport* report() { return report_ ? &*report_ : nullptr; }
  // Whether an earlier run still stands in the place of this one.
  bool spares_earlier_run() const { return folder_ && folder_->holds_unwanted_run(); }

  void save(const Progress& progress);
  // The present weights are the best of the run so far.
  void keep_best(double cost);
  // Gives the engine those weights again, if there were any.
  void restore_best();

 private:
  NamedTensors stored_best() const;
  void save_model(const char* name);
  void save_options();

  const Recipe& recipe_;
  Settings settings_;
  Facts facts_;
  Engine& engine_;
  std::function<double()> validate_;
  std::optional<RunFolder> folder_;
  std::optional<RunReport> report_;
  Progress start_;
  std::string option_file_;

  bool has_best_file_ = false;
  // Absent for one that an earlier sitting left. That may have gone on past its last checkpoint, so it is scored anew.
  std::optional<double> best_file_cost_;
  NamedTensors best_weights_;  // Without a folder.
};

}  // namespace ortrain
