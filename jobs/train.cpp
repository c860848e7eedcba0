#include "jobs/train.h"

#include <bit>
#include <chrono>
#include <cmath>
#include <deque>

#include "compiler/program/analysis.h"
#include "data/sampling/prefetch.h"
#include "executor/agreement.h"
#include "jobs/evaluate.h"
#include "runtime/atomic_file.h"
#include "runtime/error.h"
#include "runtime/random.h"
#include "runtime/units.h"
#include "training/feed/training_feed.h"
#include "training/report/run_report.h"
#include "training/run/run_state.h"

namespace ortrain {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kCheckpointInterval = std::chrono::minutes(5);
// Keeps dropout's draws apart from the data's, which start from the same seed.
constexpr uint64_t kDropoutStream = 0xd409;

struct BatchInFlight {
  PendingRun run;
  int64_t samples = 0;
  OptimizerControls controls;
  Clock::time_point started;
};

std::string account_of(const data::Dataset& pairs) {
  std::string lines = text("{} samples\n", pairs.size());
  for (int64_t i = 0; i < pairs.size(); ++i)
    lines += text("{} of {}\n", std::filesystem::path(pairs.name(i)).filename().string(), to_string(pairs.extent(i)));
  for (int64_t pixels : pairs.class_pixels()) lines += text("a class of {} pixels\n", pixels);
  return lines;
}

class Trainer {
 public:
  Trainer(Engine& engine, const Examples& training, const std::optional<Examples>& validation,
          const TrainOptions& options)
      : engine_(engine),
        observer_(engine.observer()),
        options_(options),
        feed_(engine, training, options),
        total_steps_(options.steps.value_or(options.epochs.value_or(kDefaultEpochs) * feed_.steps_per_epoch())),
        identity_(identity_of(engine.model(), training, validation, options, feed_.batch_size())),
        steps_(engine, [this](const BatchShape& shape) { return training_graph(engine_, shape, options_); }),
        plan_(steps_.get(feed_.load(feed_.largest_batch()).batch.shape()).plan) {
    if (validation) evaluator_.emplace(engine, *validation, options.objective, feed_.batch_size(), true);
    if (!options.out.empty() && engine.leads()) folder_.emplace(options.out, options.earlier);
    if (!options.out.empty() && options.earlier == Earlier::resume) resume();
    require_agreement(engine.backend(), "where to begin", text("step {}", state_.step));
    remember_data(engine, training.pairs, options.objective.loss);
    const RunStart start{.steps_done = state_.step,
                         .total_steps = total_steps_,
                         .steps_per_epoch = feed_.steps_per_epoch(),
                         .batch = feed_.batch_size(),
                         .training_samples = training.pairs.size(),
                         .validation_samples = validation ? validation->pairs.size() : 0,
                         .class_names = options.objective.loss.wants_classes() ? channel_names(training.pairs)
                                                                               : std::vector<std::string>(),
                         .hardware = engine.backend().devices().front().model,
                         .precision = engine.backend().options().precision,
                         .plan = plan_,
                         .history = state_.history};
    if (options.option_file) option_file_ = options.option_file(start);
    // Those of a resumed run stay until there is a checkpoint to go with the new ones.
    if (state_.step == 0) save_options();
    observer_.run_started(start);
    if (folder_) report_.emplace(engine, *folder_, start, validation.value_or(training), options);
  }

  TrainResult run() {
    TrainResult::End end{};
    try {
      end = take_steps();
      save();
    } catch (const Error&) {
      if (folder_ && folder_->holds_unwanted_run())
        observer_.note(text("this run has saved nothing, and '{}' holds what it held before", options_.out.string()));
      throw;
    }
    if (report_) report_->run_ended();
    warn_of_constant_predictions();
    tell_use_of_devices();
    return {end, state_.step, state_.last_loss, median(step_seconds_), plan_, state_.history};
  }

 private:
  void resume() {
    std::optional<Checkpoint> checkpoint = latest_checkpoint(options_.out);
    if (!checkpoint) return;
    state_ = restore_checkpoint(std::move(*checkpoint), engine_, identity_);
    observer_.note(text("resuming after step {} of {}", state_.step, total_steps_));
  }

  // The next step is enqueued while this one runs, unless something between the two needs this one's result.
  TrainResult::End take_steps() {
    data::Prefetcher<TrainingBatch> loader([this](int64_t number) { return feed_.load(number); },
                                           feed_.first_batch_of(state_.step), feed_.first_batch_of(total_steps_));
    for (int64_t step = state_.step + 1; step <= total_steps_; ++step) {
      if (has_stalled()) return TrainResult::End::stopped_early;
      // The last step is timed, which stops it from overlapping another.
      if (step == total_steps_ && plan_.devices.size() > 1) {
        retire_all_but(0);
        engine_.session().time_next_run();
      }
      enqueue_step(step, loader);
      if (step == total_steps_) break;
      const bool stops = engine_.agrees_to_stop();
      const bool saves = leaders_choice(engine_.backend(), checkpoint_is_due(step));
      const bool watches_loss = ends_epoch(step) && options_.schedule.kind == ScheduleKind::plateau;
      if (stops || saves || watches_loss || validates_after(step)) retire_all_but(0);
      if (stops) return TrainResult::End::interrupted;
      if (saves) save();
    }
    retire_all_but(0);
    return TrainResult::End::finished;
  }

  bool ends_epoch(int64_t step) const { return step % feed_.steps_per_epoch() == 0; }
  int64_t epoch_of(int64_t step) const { return ceil_div(step, feed_.steps_per_epoch()); }

  bool validates_after(int64_t step) const {
    return evaluator_ && (step == total_steps_ || (ends_epoch(step) && epoch_of(step) % options_.validate_every == 0));
  }

  bool checkpoint_is_due(int64_t step) const {
    if (options_.checkpoint_every > 0) return step % options_.checkpoint_every == 0;
    return Clock::now() - last_save_ >= kCheckpointInterval;
  }

  bool has_stalled() const {
    if (options_.patience == 0 || state_.history.empty()) return false;
    const EpochRecord& last = state_.history.back();
    return last.validation && ends_epoch(last.step) && last.epoch - state_.best_epoch >= options_.patience;
  }

  void enqueue_step(int64_t step, data::Prefetcher<TrainingBatch>& loader) {
    const double rate =
        learning_rate(options_.schedule, {step - 1, total_steps_, epoch_of(step) - 1, state_.plateau.cuts});
    for (bool more = true; more;) {
      const Clock::time_point started = Clock::now();
      TrainingBatch next = loader.next();
      next.controls.learning_rate = rate;
      RunInputs inputs = training_inputs(engine_, next.batch, next.controls, options_.seed, next.number);
      in_flight_.push_back({engine_.start(steps_.get(next.batch.shape()), std::move(inputs)), next.batch.samples,
                            next.controls, started});
      retire_all_but(1);
      more = !next.controls.ends_step;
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
    const NamedTensors outputs = engine_.finish(batch.run);
    const Clock::time_point now = Clock::now();
    const int64_t step = state_.step + 1;
    const double loss = finite_loss(outputs, step);
    if (batch.controls.begins_step)
      record_ = {.step = step, .epoch = epoch_of(step), .learning_rate = batch.controls.learning_rate};
    record_.loss += loss * batch.controls.share;
    record_.samples += batch.samples;
    record_.seconds += std::chrono::duration<double>(now - std::max(batch.started, last_retired_)).count();
    last_retired_ = now;
    state_.tally.add(outputs, batch.samples);
    if (batch.controls.ends_step) end_step();
  }

  void end_step() {
    state_.step = record_.step;
    state_.last_loss = record_.loss;
    state_.epoch_seconds += record_.seconds;
    step_seconds_.push_back(record_.seconds);
    observer_.step_ended(record_);
    if (report_) report_->step_ended(record_);
    if (ends_epoch(state_.step) || state_.step == total_steps_) end_epoch();
  }

  // An epoch that the run's end cuts short leaves the schedule alone, so that a longer run can go on as if unbroken.
  void end_epoch() {
    EpochRecord epoch{record_.epoch, state_.step, record_.learning_rate, state_.epoch_seconds, state_.tally.scores()};
    if (validates_after(state_.step)) validate_epoch(epoch);
    if (ends_epoch(state_.step)) {
      if (epoch.validation || !evaluator_) {
        state_.plateau.observe(epoch.validation.value_or(epoch.training).loss, options_.schedule.patience);
      }
      state_.tally = {};
      state_.epoch_seconds = 0;
    }
    if (!state_.history.empty() && state_.history.back().epoch == epoch.epoch) state_.history.pop_back();
    state_.history.push_back(epoch);
    observer_.epoch_ended(epoch);
    if (report_) report_->epoch_ended(epoch);
  }

  void validate_epoch(EpochRecord& epoch) {
    epoch.validation = evaluator_->run(true);
    epoch.best = epoch.validation->loss < state_.best_loss;
    if (!epoch.best) return;
    state_.best_loss = epoch.validation->loss;
    state_.best_epoch = epoch.epoch;
    if (!options_.out.empty()) save_model(kBestModelFile);
  }

  void save() {
    last_save_ = Clock::now();
    if (options_.out.empty()) return;
    save_checkpoint(folder_ ? &*folder_ : nullptr, engine_, state_, identity_);
    save_model(kLastModelFile);
    save_options();
    if (folder_) folder_->publish();
  }

  // A process that does not lead has no folder, and only helps to fetch the weights.
  void save_model(const char* name) { engine_.save(folder_ ? folder_->place_of(name) : options_.out / name); }

  void save_options() {
    if (folder_ && !option_file_.empty()) write_file(folder_->place_of(kOptionFile), option_file_);
  }

  void tell_use_of_devices() {
    if (!engine_.session().timeline().program) return;
    const TimeUse use = time_use(engine_.session().timeline());
    for (size_t i = 0; i < plan_.devices.size(); ++i) {
      // Another process's streams are not timed here.
      const bool is_own = engine_.backend().devices()[i].rank == engine_.backend().rank();
      observer_.note(text("{}{} sends {} a step", plan_.devices[i].name,
                          is_own ? text(" was busy for {:.0f}% of the last step, and", 100 * use.busy[i]) : "",
                          format_bytes(plan_.devices[i].sent_bytes)));
    }
  }

  void warn_of_constant_predictions() {
    if (state_.history.empty()) return;
    const EpochRecord& last = state_.history.back();
    if (!last.validation.value_or(last.training).constant_predictions) return;
    observer_.warn(
        "the model predicts one class everywhere. Train for longer, or for a rare class try --loss with dice, or "
        "--class-weights.");
  }

  Engine& engine_;
  Observer& observer_;
  const TrainOptions& options_;
  TrainingFeed feed_;
  int64_t total_steps_;
  RunIdentity identity_;
  StepCache<BatchShape> steps_;
  Plan plan_;
  std::optional<Evaluator> evaluator_;
  std::optional<RunFolder> folder_;
  std::optional<RunReport> report_;
  std::string option_file_;

  RunState state_;
  std::deque<BatchInFlight> in_flight_;
  StepRecord record_;  // Of the step that is being retired.
  std::vector<double> step_seconds_;
  Clock::time_point last_retired_;
  Clock::time_point last_save_ = Clock::now();
};

}  // namespace

void validate(const TrainOptions& options, bool has_validation_data) {
  constexpr int64_t kMostSteps = 1'000'000'000;
  validate(options.optimizer);
  validate(options.schedule);
  if (options.optimizer.kind == OptimizerKind::lbfgs)
    fail("lbfgs is for `ortrain optimize`. Train with adam, adamw or sgd.");
  if (options.steps && options.epochs) fail("give --steps or --epochs, not both.");
  const int64_t length = options.steps.value_or(options.epochs.value_or(1));
  if (length < 1 || length > kMostSteps) fail("--steps and --epochs must be from 1 to {}.", kMostSteps);
  if (options.validate_every < 1) fail("--val-every must be at least 1.");
  if (options.patience < 0 || options.checkpoint_every < 0)
    fail("--patience and --checkpoint-every may not be negative.");
  if (options.patience > 0 && !has_validation_data) {
    fail("--patience watches the validation loss. Give --val-images and --val-masks, or --val-split.");
  }
  if (options.validate_every != 1 && !has_validation_data)
    fail("--val-every needs data to validate on. Give --val-images and --val-masks, or --val-split.");
  if (!options.out.empty()) require_usable(options.out, options.earlier);
}

Graph training_graph(Engine& engine, const BatchShape& shape, const TrainOptions& options) {
  return training_graph(engine.model(), shape, options.objective,
                        {.batch_statistics = !options.freeze_bn, .dropout = options.dropout}, options.optimizer,
                        engine.backend().options().precision == Precision::fp16);
}

RunInputs training_inputs(const Engine& engine, const Batch& batch, const OptimizerControls& controls, uint64_t seed,
                          int64_t number) {
  RunInputs inputs = batch.run_inputs(engine.model());
  inputs.tensors = controls.inputs();
  Tensor& key = inputs.tensors[kDropoutKey] = Tensor({}, DType::i64);
  key.integers()[0] = std::bit_cast<int64_t>(subkey(subkey(seed, kDropoutStream), number));
  return inputs;
}

double finite_loss(const NamedTensors& outputs, int64_t step) {
  const double loss = outputs.at(kLossOutput).at(0);
  if (!std::isfinite(loss)) {
    fail("the loss is {} at step {}. {}", loss, step,
         step == 1
             ? "Check the range of the images and targets, and the model's weights."
             : "Training has diverged: try a lower --lr, --warmup or --clip-norm. What was saved before is unharmed.");
  }
  return loss;
}

TrainResult train(Engine& engine, const Examples& training, const std::optional<Examples>& validation,
                  const TrainOptions& options) {
  validate(options, validation.has_value());
  for (const std::string& note : engine.model().notes()) engine.observer().note(note);
  tell_classes(engine, training.pairs);
  if (engine.backend().devices().back().rank > 0)
    require_agreement(engine.backend(), "the data", account_of(training.pairs));
  return Trainer(engine, training, validation, options).run();
}

double median(std::vector<double> values) {
  if (values.empty()) return 0;
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace ortrain
