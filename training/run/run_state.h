// Where a training run stands, apart from its variables, and how both go into a checkpoint and come back.
#pragma once

#include "jobs/engine.h"
#include "training/run/run_folder.h"
#include "training/run/run_identity.h"
#include "training/step/rate_schedule.h"

namespace ortrain {

struct RunState {
  int64_t step = 0;  // Those that are done. The place in the data follows from it.
  double last_loss = 0;
  Plateau plateau;
  double best_loss = std::numeric_limits<double>::infinity();
  int64_t best_epoch = 0;
  // Of the epoch under way.
  Tally tally;
  double epoch_seconds = 0;
  std::vector<EpochRecord> history;
};

// `folder` is null in a process that does not lead, which only helps to fetch the variables.
void save_checkpoint(RunFolder* folder, Engine& engine, const RunState& state, const RunIdentity& identity);
// Sets the engine's variables. Throws an Error if the checkpoint belongs to another run.
RunState restore_checkpoint(Checkpoint checkpoint, Engine& engine, const RunIdentity& identity);

}  // namespace ortrain
