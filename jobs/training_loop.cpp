#include "jobs/training_loop.h"

#include <bit>
#include <chrono>
#include <deque>

#include "executor/agreement.h"
#include "runtime/random.h"
#include "training/step/finite.h"

namespace ortrain {
namespace {

using Clock = std::chrono::steady_clock;
using End = TrainResult::End;

constexpr auto kCheckpointInterval = std::chrono::minutes(5);
// Keeps dropout's draws apart from the data's, which start from the same seed.
constexpr uint64_t kDropoutStream = 0xd409;

// Where a step lies in the run. Both count from 1.
struct Place {
  int64_t step = 0;
  int64_t epoch = 0;
  bool ends_epoch = false;
  bool ends_run = false;
};

struct BatchInFlight {
  PendingRun run;
  Place place;
  int64_t samples = 0;
  OptimizerControls controls;
  Clock::time_point started;
};

class Trainer : TrainingParts {
 public:
  explicit Trainer(const TrainingParts& parts)
      : TrainingParts(parts), observer_(engine.observer()), progress_(keeper.start()), saved_step_(progress_.step) {}

  TrainResult run() {
    const double waited_before = engine.session().seconds_waited_for_input();
    End end = End::finished;
    try {
      end = take_steps();
    } catch (const NotFinite&) {
      throw;
    } catch (...) {
      save_what_is_sound();
      throw;
    }
    const double waited = engine.session().seconds_waited_for_input() - waited_before;
    save();
    if (RunReport* report = keeper.report()) {
      engine.with_averages([&] { report->draw_previews(); });
      report->run_ended(end == End::finished);
    }
    if (end == End::interrupted) wait_for_the_leader();
    return {
        end,        progress_.step,   progress_.last_loss, median(step_seconds_), seconds_ > 0 ? waited / seconds_ : 0,
        start.plan, progress_.history};
  }

 private:
  // The next step is enqueued while this one runs, unless something between the two needs this one's result.
  End take_steps() {
    if (!progress_.is_concluded) conclude_epoch(is_over(progress_.step, progress_.epochs));
    Place place{.step = progress_.step, .epoch = progress_.epochs + 1};
    for (place.ends_run = is_over(progress_.step, progress_.epochs); !place.ends_run;) {
      if (has_stalled()) return End::stopped_early;
      place.epoch += place.ends_epoch ? 1 : 0;
      const StepBatches batches = source.batches_of(place.step, place.step + 1 == recipe.steps);
      place.step += 1;
      place.ends_epoch = batches.ends_epoch;
      place.ends_run = is_over(place.step, place.ends_epoch ? place.epoch : place.epoch - 1);
      // The last step is timed, which stops it from overlapping another.
      if (place.ends_run && start.plan.devices.size() > 1) {
        retire_all_but(0);
        engine.session().time_next_run();
      }
      enqueue(batches, place);
      if (!place.ends_run && pause_after(place)) return End::interrupted;
    }
    retire_all_but(0);
    return End::finished;
  }

  // Does what is due between two steps, and tells whether to stop.
  bool pause_after(const Place& place) {
    const bool watches_epoch =
        observer_.looks_at_epochs() || recipe.schedule.kind == ScheduleKind::plateau || validates_after(place.epoch);
    if (leaders_choice(engine.backend(), observer_.looks_at_steps() || (place.ends_epoch && watches_epoch)))
      retire_all_but(0);
    if (engine.agrees_to_stop()) {
      retire_all_but(0);
      if (!place.ends_epoch) end_epoch(place);
      return true;
    }
    if (!recipe.out.empty() && leaders_choice(engine.backend(), checkpoint_is_due(place.step))) {
      retire_all_but(0);
      save();
    }
    if (RunReport* report = keeper.report(); report != nullptr && report->wants_previews()) {
      retire_all_but(0);
      engine.with_averages([&] { report->draw_previews(); });
    }
    return false;
  }

  bool is_over(int64_t steps_done, int64_t epochs_done) const {
    return recipe.steps ? steps_done >= *recipe.steps : epochs_done >= recipe.epochs.value_or(kDefaultEpochs);
  }

  bool validates_after(int64_t epoch) const { return validate && epoch % recipe.validation.every == 0; }

  bool checkpoint_is_due(int64_t step) const {
    if (recipe.checkpoint_every > 0) return step % recipe.checkpoint_every == 0;
    return Clock::now() - last_save_ >= kCheckpointInterval;
  }

  bool has_stalled() const {
    if (recipe.validation.patience == 0 || progress_.history.empty()) return false;
    const EpochRecord& last = progress_.history.back();
    return last.validation && last.epoch == progress_.epochs &&
           last.epoch - progress_.best_epoch >= recipe.validation.patience;
  }

  void enqueue(const StepBatches& step, const Place& place) {
    const double rate =
        learning_rate(recipe.schedule, {place.step - 1, start.total_steps, place.epoch - 1, progress_.plateau.cuts});
    const auto size_of = [&](const Batch& batch) {
      return static_cast<double>(recipe.optimizer.by_size ? batch.samples : element_count(batch.target.shape()));
    };
    double whole_step = 0;
    for (const Batch& batch : step.batches) whole_step += size_of(batch);
    for (size_t i = 0; i < step.batches.size(); ++i) {
      const Clock::time_point started = Clock::now();
      const Batch& batch = step.batches[i];
      const OptimizerControls controls{rate, size_of(batch) / whole_step, i == 0, i + 1 == step.batches.size()};
      RunInputs inputs = batch.run_inputs(engine.model());
      inputs.tensors = controls.inputs();
      Tensor& key = inputs.tensors[kDropoutKey] = Tensor({}, DType::i64);
      key.integers()[0] =
          std::bit_cast<int64_t>(subkey(subkey(recipe.load.seed, kDropoutStream), step.first_number + i));
      const Step planned = steps.get(batch.shape());
      in_flight_.push_back({engine.start(planned, std::move(inputs)), place, batch.samples, controls, started});
      // A run in tiles is over by now.
      retire_all_but(planned.plan.devices.front().tiles > 0 ? 0 : 1);
    }
  }

  void retire_all_but(size_t count) {
    while (in_flight_.size() > count) {
      const BatchInFlight batch = in_flight_.front();
      in_flight_.pop_front();
      retire(batch);
    }
  }

  void retire(const BatchInFlight& batch) {
    const NamedTensors outputs = engine.finish(batch.run);
    const Clock::time_point now = Clock::now();
    const double loss = outputs.at(kLossOutput).at(0);
    if (!std::isfinite(loss)) {
      throw NotFinite(text(
          "the loss is {} at step {}. {}", loss, batch.place.step,
          batch.place.step == 1 ? "Check the range of the images and targets, and the model's weights." : kDiverged));
    }
    if (batch.controls.begins_step) {
      record_ = {.step = batch.place.step, .epoch = batch.place.epoch, .learning_rate = batch.controls.learning_rate};
      step_tally_ = {};
    }
    step_tally_.add(outputs, batch.samples);
    record_.samples += batch.samples;
    record_.seconds += std::chrono::duration<double>(now - std::max(batch.started, last_retired_)).count();
    last_retired_ = now;
    if (batch.controls.ends_step) end_step(batch.place);
  }

  void end_step(const Place& place) {
    record_.loss = step_tally_.scores().loss;
    progress_.step = place.step;
    progress_.last_loss = record_.loss;
    progress_.tally.add(step_tally_);
    progress_.epoch_seconds += record_.seconds;
    step_seconds_.push_back(record_.seconds);
    seconds_ += record_.seconds;
    observer_.step_ended(record_);
    if (RunReport* report = keeper.report()) report->step_ended(record_);
    if (place.ends_epoch || place.ends_run) end_epoch(place);
  }

  // An epoch that is cut short stays open, so that a longer run can go on as if unbroken.
  void end_epoch(const Place& place) {
    std::vector<EpochRecord>& history = progress_.history;
    if (!history.empty() && history.back().epoch == place.epoch) history.pop_back();
    history.push_back(
        {place.epoch, place.step, record_.learning_rate, progress_.epoch_seconds, progress_.tally.scores()});
    if (place.ends_epoch) {
      progress_.epochs = place.epoch;
      progress_.tally = {};
      progress_.epoch_seconds = 0;
    }
    progress_.is_concluded = false;
    conclude_epoch(place.ends_run);
  }

  // If validation fails, the run is saved as it stands, and takes this up again when it is resumed.
  void conclude_epoch(bool ends_run) {
    EpochRecord epoch = progress_.history.back();
    const bool is_whole = epoch.epoch == progress_.epochs;
    if ((is_whole && validates_after(epoch.epoch)) || (validate && ends_run)) {
      engine.with_averages([&] {
        epoch.validation = validate();
        epoch.best = cost_of(*epoch.validation) < progress_.best_cost;
        if (epoch.best) keeper.keep_best(cost_of(*epoch.validation));
      });
    }
    const double cost = cost_of(epoch.validation.value_or(epoch.training));
    if (epoch.best) {
      progress_.best_cost = cost;
      progress_.best_epoch = epoch.epoch;
    }
    if (is_whole && (epoch.validation || !validate)) progress_.plateau.observe(cost, recipe.schedule.patience);
    progress_.history.back() = epoch;
    progress_.is_concluded = true;
    observer_.epoch_ended(epoch);
    if (RunReport* report = keeper.report()) report->epoch_ended(epoch);
  }

  void save() {
    // Not to be tried again if it fails.
    saved_step_ = progress_.step;
    last_save_ = Clock::now();
    keeper.save(progress_);
  }

  // The launcher ends all ranks once one has failed or been interrupted, so none leaves before everything is written.
  void wait_for_the_leader() { leaders_choice(engine.backend(), true); }

  void save_what_is_sound() {
    if (recipe.out.empty()) return;
    try {
      retire_all_but(0);
      if (progress_.step == saved_step_) return;
      save();
      observer_.note(text("saved after step {}; --resume goes on from there", progress_.step));
      if (RunReport* report = keeper.report()) report->run_ended(false);
      wait_for_the_leader();
    } catch (const std::exception& error) {
      observer_.warn(text("the run could not be saved: {}", error.what()));
    }
  }

  Observer& observer_;
  Progress progress_;
  int64_t saved_step_;
  std::deque<BatchInFlight> in_flight_;
  // Of the step that is being retired.
  StepRecord record_;
  Tally step_tally_;
  std::vector<double> step_seconds_;
  double seconds_ = 0;
  Clock::time_point last_retired_;
  Clock::time_point last_save_ = Clock::now();
};

}  // namespace

TrainResult run_training_loop(const TrainingParts& parts) { return Trainer(parts).run(); }

}  // namespace ortrain
