#include "jobs/evaluator.h"

#include <numeric>

#include "data/sampling/batches.h"
#include "training/step/finite.h"

namespace ortrain {

Evaluator::Evaluator(Engine& engine, OpenData data, const Recipe& recipe, Demands& demands)
    : engine_(engine),
      data_(std::move(data)),
      validates_(recipe.command == kTrain),
      groups_(data::batches_of_one_size(data_.examples.pairs,
                                        data_.stream ? INT64_MAX : batch_size(recipe.batch, INT64_MAX))),
      steps_(
          engine,
          [&engine, objective = recipe.objective](const BatchShape& shape) {
            return evaluation_graph(engine.model(), shape, objective);
          },
          validates_) {
  std::vector<BatchShape> shapes;
  std::set<std::pair<Shape, size_t>> seen;
  for (const std::vector<int64_t>& group : groups_) {
    if (seen.emplace(data_.examples.pairs.extent(group.front()), group.size()).second)
      shapes.push_back(batches_of(data_.examples, group).front().shape());
  }
  steps_.plan_ahead(shapes, recipe.dry_run, demands);
}

std::vector<Batch> Evaluator::batches_of(const Examples& examples, const std::vector<int64_t>& indices) const {
  std::vector<data::Sample> samples;
  for (const int64_t index : indices) samples.push_back(examples.pairs.sample(index));
  return make_tiled_batches(engine_.geometry(), samples, examples.shared);
}

void Evaluator::for_each_batch(const std::function<void(const Batch&, const std::string&)>& visit) const {
  const auto visit_groups = [&](const Examples& examples, const std::vector<std::vector<int64_t>>& groups) {
    for (const std::vector<int64_t>& group : groups) {
      for (const Batch& batch : batches_of(examples, group)) visit(batch, examples.pairs.name(group.front()));
    }
  };
  if (!data_.stream) return visit_groups(data_.examples, groups_);
  while (const std::optional<Examples> examples = data_.stream())
    visit_groups(*examples, data::batches_of_one_size(examples->pairs, INT64_MAX));
}

Scores Evaluator::run() {
  struct InFlight {
    PendingRun run;
    int64_t samples = 0;
    std::string name;
  };
  Tally tally;
  std::optional<InFlight> earlier;
  int64_t done = 0;
  const auto retire = [&] {
    const NamedTensors outputs = engine_.finish(earlier->run);
    if (!std::ranges::all_of(outputs, [](const auto& output) { return is_finite(output.second); })) {
      throw NotFinite(text("the model's output is not finite for the batch that begins with '{}'. {}", earlier->name,
                           validates_ ? kDiverged : "Check the range of the images, and the model's weights."));
    }
    tally.add(outputs, earlier->samples);
    done += earlier->samples;
    if (!data_.stream) engine_.observer().progress("evaluating", done, data_.known_samples());
  };
  for_each_batch([&](const Batch& batch, const std::string& name) {
    if (!validates_ && engine_.agrees_to_stop()) throw Interrupted();
    Step step = steps_.get(batch.shape());
    step.is_interruptible = !validates_;
    const PendingRun run = engine_.start(step, batch.run_inputs(engine_.model()));
    if (earlier) retire();
    earlier = {run, batch.samples, name};
  });
  retire();
  if (tally.is_empty()) fail("there is nothing to score: every pixel is ignored. Check --ignore-label and the masks.");
  return tally.scores();
}

}  // namespace ortrain
