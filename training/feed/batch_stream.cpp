#include "training/feed/batch_stream.h"

#include <chrono>
#include <numeric>

#include "runtime/error.h"
#include "training/feed/batch.h"

namespace ortrain {
namespace {

using Clock = std::chrono::steady_clock;

Batch whole_batch(const Engine& engine, const Examples& examples) {
  std::vector<int64_t> indices(examples.pairs.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::vector<data::Sample> samples;
  for (const int64_t index : indices) samples.push_back(examples.pairs.sample(index));
  return make_batch(engine, samples, further_samples(examples.further, indices));
}

[[noreturn]] void fail_empty() {
  fail(
      "a pass over the batches gave none. A generator lasts for one pass: for more, give something that can be "
      "iterated again.");
}

class StreamTrainer {
 public:
  StreamTrainer(Engine& engine, const TrainOptions& options)
      : engine_(engine),
        options_(options),
        steps_(engine, [this](const BatchShape& shape) { return training_graph(engine_, shape, options_); }) {}

  std::vector<EpochRecord> run(const BatchStream& stream, const std::function<Scores()>& validate) {
    std::vector<EpochRecord> history;
    double best_loss = std::numeric_limits<double>::infinity();
    int64_t best_epoch = 0;
    while (!is_over() && (options_.steps || std::ssize(history) < options_.epochs.value_or(kDefaultEpochs))) {
      EpochRecord epoch = pass_over(stream, std::ssize(history) + 1);
      if (validate && epoch.epoch % options_.validate_every == 0) epoch.validation = validate();
      epoch.best = epoch.validation && epoch.validation->loss < best_loss;
      if (epoch.best) std::tie(best_loss, best_epoch) = std::pair(epoch.validation->loss, epoch.epoch);
      if (epoch.validation || !validate)
        plateau_.observe(epoch.validation.value_or(epoch.training).loss, options_.schedule.patience);
      engine_.observer().epoch_ended(history.emplace_back(epoch));
      if (options_.patience > 0 && epoch.validation && epoch.epoch - best_epoch >= options_.patience) break;
    }
    return history;
  }

 private:
  bool is_over() { return step_ == options_.steps || engine_.agrees_to_stop(); }

  EpochRecord pass_over(const BatchStream& stream, int64_t number) {
    EpochRecord epoch{.epoch = number};
    Tally tally;
    std::optional<Examples> next = stream();
    if (!next) fail_empty();
    remember_data(engine_, next->pairs, options_.objective.loss);
    while (next) {
      const Clock::time_point began = Clock::now();
      const Batch batch = whole_batch(engine_, *next);
      const double rate =
          learning_rate(options_.schedule, {step_, options_.steps.value_or(1), number - 1, plateau_.cuts});
      const PendingRun run = engine_.start(
          steps_.get(batch.shape()), training_inputs(engine_, batch, {.learning_rate = rate}, options_.seed, step_));
      // The caller makes its next batch while this one runs.
      next = ++step_ == options_.steps ? std::nullopt : stream();
      const NamedTensors outputs = engine_.finish(run);
      tally.add(outputs, batch.samples);
      const double seconds = std::chrono::duration<double>(Clock::now() - began).count();
      engine_.observer().step_ended({step_, number, finite_loss(outputs, step_), rate, batch.samples, seconds});
      epoch.learning_rate = rate;
      epoch.seconds += seconds;
      if (is_over()) break;
    }
    epoch.step = step_;
    epoch.training = tally.scores();
    return epoch;
  }

  Engine& engine_;
  const TrainOptions& options_;
  StepCache<BatchShape> steps_;
  Plateau plateau_;
  int64_t step_ = 0;
};

}  // namespace

Scores evaluate_stream(Engine& engine, const BatchStream& stream, const Objective& objective) {
  StepCache<BatchShape> steps(
      engine, [&](const BatchShape& shape) { return evaluation_graph(engine.model(), shape, objective); }, true);
  std::optional<Examples> next = stream();
  if (!next) fail_empty();
  Tally tally;
  while (next) {
    const Batch batch = whole_batch(engine, *next);
    const PendingRun run = engine.start(steps.get(batch.shape()), batch.run_inputs(engine.model()));
    next = stream();
    tally.add(engine.finish(run), batch.samples);
  }
  return tally.scores();
}

std::vector<EpochRecord> train_on_stream(Engine& engine, const BatchStream& stream,
                                         const std::function<Scores()>& validate, const TrainOptions& options) {
  ortrain::validate(options, static_cast<bool>(validate));
  if (!options.steps &&
      (options.schedule.kind == ScheduleKind::cosine || options.schedule.kind == ScheduleKind::poly)) {
    fail(
        "this schedule needs the run's length, which batches from an iterable do not tell. Give steps, and not "
        "epochs.");
  }
  return StreamTrainer(engine, options).run(stream, validate);
}

}  // namespace ortrain
