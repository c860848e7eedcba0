#include "training/feed/batch_source.h"

#include <set>
#include <utility>

#include "runtime/error.h"

namespace ortrain {
namespace {

// An epoch's last step may have fewer batches than the others.
class Epochs {
 public:
  Epochs(int64_t batches, int64_t accumulate) : batches_(batches), accumulate_(accumulate) {}

  int64_t steps() const { return ceil_div(batches_, accumulate_); }
  Range batches_of(int64_t step) const { return {first_batch_of(step), first_batch_of(step + 1)}; }
  bool ends_with(int64_t step) const { return (step + 1) % steps() == 0; }

 private:
  int64_t first_batch_of(int64_t step) const { return step / steps() * batches_ + step % steps() * accumulate_; }

  int64_t batches_;
  int64_t accumulate_;
};

class DrawnBatches final : public BatchSource {
 public:
  DrawnBatches(const SizeRules& sizes, const Examples& examples, int64_t batch, const data::Augmentation& augmentation,
               data::Sampling sampling, uint64_t seed, int64_t accumulate)
      : sizes_(sizes),
        shared_(examples.shared),
        batches_(examples.pairs, batch, augmentation, seed, sampling),
        epochs_(batches_.per_epoch(), accumulate) {}

  std::optional<int64_t> steps_per_epoch() const override { return epochs_.steps(); }

  std::vector<Batch> specimens() const override {
    std::vector<Batch> batches;
    std::set<std::pair<Shape, size_t>> seen;
    for (int64_t number = 0; number < batches_.steps_with_every_size(); ++number) {
      if (seen.emplace(batches_.extent(number), batches_.indices(number).size()).second)
        batches.push_back(load(number));
    }
    return batches;
  }

  StepBatches batches_of(int64_t step, bool /*is_last*/) override {
    const Range numbers = epochs_.batches_of(step);
    StepBatches result{.first_number = numbers.begin, .ends_epoch = epochs_.ends_with(step)};
    for (int64_t number = numbers.begin; number < numbers.end; ++number) result.batches.push_back(load(number));
    return result;
  }

 private:
  Batch load(int64_t number) const { return make_batch(sizes_, batches_.samples(number), shared_); }

  const SizeRules& sizes_;
  SharedInputs shared_;
  data::TrainingBatches batches_;
  Epochs epochs_;
};

class TakenBatches final : public BatchSource {
 public:
  TakenBatches(const SizeRules& sizes, const OpenData& data, Pacing pacing)
      : sizes_(sizes), first_(whole_batch(sizes, data.examples)), stream_(data.stream), accumulate_(pacing.accumulate) {
    if (const auto batches = pacing.epoch_batches ? pacing.epoch_batches : data.length)
      epochs_.emplace(*batches, accumulate_);
  }

  std::optional<int64_t> steps_per_epoch() const override {
    return epochs_ ? std::optional(epochs_->steps()) : std::nullopt;
  }

  std::vector<Batch> specimens() const override { return {first_}; }

  StepBatches batches_of(int64_t step, bool is_last) override {
    StepBatches result{.first_number = step * accumulate_};
    if (epochs_) {
      while (std::ssize(result.batches) < epochs_->batches_of(step).size()) result.batches.push_back(next());
      result.ends_epoch = epochs_->ends_with(step);
      return result;
    }
    // Only a look ahead tells where a pass of unknown length ends.
    while (!result.ends_epoch && std::ssize(result.batches) < accumulate_) {
      result.batches.push_back(next());
      if (is_last && std::ssize(result.batches) == accumulate_) break;
      ahead_ = stream_();
      result.ends_epoch = !ahead_;
    }
    return result;
  }

 private:
  // From one pass into the next.
  Batch next() {
    std::optional<Examples> examples = std::exchange(ahead_, std::nullopt);
    while (!examples) examples = stream_();
    return whole_batch(sizes_, *examples);
  }

  const SizeRules& sizes_;
  Batch first_;
  ExampleStream stream_;
  int64_t accumulate_;
  std::optional<Epochs> epochs_;
  std::optional<Examples> ahead_;
};

}  // namespace

std::unique_ptr<BatchSource> draw_batches(const SizeRules& sizes, const Examples& examples, int64_t batch,
                                          const data::Augmentation& augmentation, data::Sampling sampling,
                                          uint64_t seed, Pacing pacing) {
  const Port& input = sizes.model().inputs().front();
  if (!augmentation.crop.empty() && std::ssize(augmentation.crop) != input.spatial_rank()) {
    fail("--crop {} has {} axes, but the model's input has {}.", to_string(augmentation.crop), augmentation.crop.size(),
         input.spatial_rank());
  }
  sampling.per_epoch = pacing.epoch_batches.value_or(0);
  return std::make_unique<DrawnBatches>(sizes, examples, batch, augmentation, sampling, seed, pacing.accumulate);
}

std::unique_ptr<BatchSource> take_batches(const SizeRules& sizes, const OpenData& data, Pacing pacing) {
  return std::make_unique<TakenBatches>(sizes, data, pacing);
}

}  // namespace ortrain
