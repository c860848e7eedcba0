#include "jobs/evaluate.h"

#include "data/sampling/batches.h"
#include "data/sampling/prefetch.h"

namespace ortrain {

Evaluator::Evaluator(Engine& engine, Examples examples, const Objective& objective, std::optional<int64_t> batch,
                     bool quiet)
    : engine_(engine),
      examples_(std::move(examples)),
      groups_(data::batches_of_one_size(examples_.pairs, batch_size(batch, examples_.pairs.size()))),
      steps_(
          engine,
          [&engine, objective](const BatchShape& shape) { return evaluation_graph(engine.model(), shape, objective); },
          quiet) {
  const auto largest = std::ranges::max_element(groups_, {}, [&](const std::vector<int64_t>& group) {
    return element_count(examples_.pairs.extent(group.front())) * std::ssize(group);
  });
  steps_.get(load(largest - groups_.begin()).front().shape());
}

std::vector<Batch> Evaluator::load(int64_t group) const {
  std::vector<data::Sample> samples;
  for (const int64_t index : groups_[group]) samples.push_back(examples_.pairs.sample(index));
  return make_tiled_batches(engine_, samples, further_samples(examples_.further, groups_[group]));
}

Scores Evaluator::run(bool to_the_end) {
  Tally tally;
  std::optional<std::pair<PendingRun, int64_t>> earlier;
  int64_t done = 0;
  const auto retire = [&] {
    tally.add(engine_.finish(earlier->first), earlier->second);
    engine_.observer().progress("evaluating", done += earlier->second, examples_.pairs.size());
  };
  data::Prefetcher<std::vector<Batch>> loader([this](int64_t group) { return load(group); }, 0, std::ssize(groups_));
  while (!loader.done()) {
    for (const Batch& batch : loader.next()) {
      if (!to_the_end && engine_.observer().wants_stop()) throw Interrupted();
      const PendingRun run = engine_.start(steps_.get(batch.shape()), batch.run_inputs(engine_.model()));
      if (earlier) retire();
      earlier.emplace(run, batch.samples);
    }
  }
  retire();
  return tally.scores();
}

}  // namespace ortrain
