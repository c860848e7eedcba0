// A training run as a checkpoint holds it.
#pragma once

#include "executor/session.h"
#include "training/report/observer.h"
#include "training/run/facts.h"
#include "training/run/run_folder.h"
#include "training/run/settings.h"
#include "training/step/rate_schedule.h"

namespace ortrain {

// Where a run stands, apart from its variables.
struct Progress {
  // Those that are done. The place in the data follows from the step.
  int64_t step = 0;
  int64_t epochs = 0;
  double last_loss = 0;
  // These watch a cost: the monitored loss, or the negative of a score.
  Plateau plateau;
  double best_cost = std::numeric_limits<double>::infinity();
  int64_t best_epoch = 0;
  // Of the epoch under way.
  Tally tally;
  double epoch_seconds = 0;
  std::vector<EpochRecord> history;
  bool is_concluded = true;  // False if the last of those has yet to be validated and observed.
};

struct SavedRun {
  Settings recipe;
  Facts facts;
  Progress progress;
  NamedTensors variables;
};

// `folder` is null in a process that does not lead, which only helps to fetch the variables. With none at all, this
// still throws if one is not finite.
void save_run(RunFolder* folder, Session& session, const Settings& recipe, const Facts& facts,
              const Progress& progress);
// Of the present version.
SavedRun saved_run_of(Checkpoint checkpoint);

// The tensors whose names begin with the prefix, without it.
NamedTensors take_with_prefix(NamedTensors& tensors, std::string_view prefix);

}  // namespace ortrain
