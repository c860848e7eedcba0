#include "training/run/version1.h"

#include <algorithm>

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

// They were resized, and otherwise taken as they are.
void keep_arrays_as_they_were(Settings& recipe) {
  const bool are_arrays = recipe.contains("images") && recipe["images"].front().ends_with(".npy");
  const bool are_resized = are_arrays && recipe.contains("resize");
  recipe["prepared"] = {are_resized ? "false" : "true"};
  if (!are_resized) return;
  for (const char* name : {"mean", "std"}) recipe[name] = {"none"};
}

// Values that are now taken for void or no-data were ranked as classes, and an ignored one could stand for a class.
void keep_classes_as_they_were(SavedRun& run) {
  const auto fact = run.facts.find(kClassesFact);
  if (fact == run.facts.end() || !fact->second.starts_with('\'') || fact->second.find("closest") != std::string::npos)
    return;
  Words classes;
  Words ignored;
  for (const std::string& entry : split_at(',', fact->second.substr(1)))
    (entry.find(" -> ") == std::string::npos ? ignored : classes).push_back(entry.substr(0, entry.find(' ')));
  const auto begins_ignored = [&](const std::string& labels) {
    return std::ranges::count(ignored, labels.substr(0, labels.find_first_of("+-", 1))) > 0;
  };
  if (std::ranges::any_of(classes, begins_ignored)) {
    run.facts.erase(fact);
  } else {
    run.recipe.try_emplace("classes", Words{listing(classes, SIZE_MAX)});
  }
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
  // Files were read, paired, laid over each other, split and cropped with no questions asked.
  for (const char* name : {"ignore-metadata", "guess-pairs", "ignore-geometry", "sample-unlabelled"})
    run.recipe[name] = {"true"};
  if (run.recipe.contains("val-split")) run.recipe["split-pages"] = {"true"};
  if (texts["--accumulate"] != "1") run.recipe["accumulate-by-size"] = {"true"};
  run.recipe["normalize"] = {"scaled"};  // Also for a model that takes raw pixels.
  run.recipe["window"] = {"whole"};
  keep_arrays_as_they_were(run.recipe);
  for (const char* name : {kGraphFact, kTrainingSamplesFact, kValidationSamplesFact, kBatchFact, kClassesFact})
    run.facts[name] = texts[name];
  // A long map was cut short, and cannot be compared.
  if (run.facts[kClassesFact].find(" more") != std::string::npos) run.facts.erase(kClassesFact);

  keep_classes_as_they_were(run);

  Row(checkpoint.tensors["progress"]).read(run.progress);
  const auto count = [&](const char* name) {
    return std::max<int64_t>(to_number<int64_t>(texts[name]).value_or(1), 1);
  };
  run.progress.epochs =
      run.progress.step / ceil_div(count(kTrainingSamplesFact), count(kBatchFact) * count("--accumulate"));
  return run;
}

}  // namespace ortrain
