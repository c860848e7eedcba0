#include "training/run/version1.h"

#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain {
namespace {

// The progress was a row of numbers, in the order in which this reads them.
class Row {
 public:
  explicit Row(const Tensor& stored) : stored_(stored) {}

  void read(Progress& progress) {
    numbers(progress.step, progress.last_loss, progress.plateau.best, progress.plateau.stalls, progress.plateau.cuts,
            progress.best_cost, progress.best_epoch, progress.epoch_seconds);
    many(progress.history);
  }

 private:
  double next() {
    if (next_ == stored_.size()) fail("the checkpoint's record of progress is damaged.");
    return stored_.at(next_++);
  }

  template <typename... Numbers>
  void numbers(Numbers&... values) {
    ((values = static_cast<Numbers>(next())), ...);
  }

  template <typename T>
  void many(std::vector<T>& items) {
    for (auto count = static_cast<int64_t>(next()); count > 0; --count) read(items.emplace_back());
  }

  template <typename T>
  void maybe(std::optional<T>& item) {
    if (next() != 0) read(item.emplace());
  }

  void read(double& value) { value = next(); }
  void read(ClassScores& scores) { numbers(scores.iou, scores.dice, scores.soft_iou, scores.accuracy); }

  void read(Scores& scores) {
    numbers(scores.samples, scores.loss, scores.constant_predictions);
    many(scores.classes);
    maybe(scores.overall);
    maybe(scores.psnr);
  }

  void read(EpochRecord& record) {
    numbers(record.epoch, record.step, record.learning_rate, record.seconds, record.best);
    read(record.training);
    maybe(record.validation);
  }

  const Tensor& stored_;
  int64_t next_ = 0;
};

// With the amounts that entries without one had then.
std::string with_amounts(const std::string& augment) {
  Words entries = split_at(',', augment);
  for (std::string& entry : entries) {
    if (entry == "noise") entry += "=0.03";
    if (entry == "brightness") entry += "=0.1";
  }
  return listing(entries, SIZE_MAX);
}

}  // namespace

SavedRun migrated_from_version1(Checkpoint checkpoint, Settings options) {
  SavedRun run{.recipe = std::move(options),
               .progress = {.tally = Tally(take_with_prefix(checkpoint.tensors, "sum/"))},
               .variables = take_with_prefix(checkpoint.tensors, "variable/")};
  std::map<std::string, std::string>& texts = checkpoint.texts;
  for (const std::string name : {"accumulate", "optimizer", "seed", "mean", "std", "resize", "loss", "class-weights",
                                 "focal-gamma", "output-weights"}) {
    if (const std::string& word = texts["--" + name]; word != "none") run.recipe[name] = {word};
  }
  run.recipe.try_emplace("batch", Words{texts[kBatchFact]});
  if (run.recipe.contains("augment")) run.recipe["augment"] = {with_amounts(run.recipe["augment"].front())};
  run.recipe["prepared"] = {"true"};  // Arrays always were.
  for (const char* name : {kGraphFact, kTrainingSamplesFact, kValidationSamplesFact, kBatchFact, kClassesFact})
    run.facts[name] = texts[name];
  // A long map was cut short, and cannot be compared.
  if (run.facts[kClassesFact].find(" more") != std::string::npos) run.facts.erase(kClassesFact);

  Row(checkpoint.tensors["progress"]).read(run.progress);
  const auto count = [&](const char* name) {
    return std::max<int64_t>(to_number<int64_t>(texts[name]).value_or(1), 1);
  };
  run.progress.epochs =
      run.progress.step / ceil_div(count(kTrainingSamplesFact), count(kBatchFact) * count("--accumulate"));
  return run;
}

}  // namespace ortrain
