#include "training/run/saved_run.h"

#include <nlohmann/json.hpp>

#include "training/step/finite.h"
#include "training/step/optimizer.h"

namespace ortrain {
namespace {

using nlohmann::json;

constexpr std::string_view kVariables = "variable/";
constexpr std::string_view kSums = "sum/";
constexpr std::string_view kRecipe = "recipe/";
constexpr std::string_view kFacts = "fact/";
constexpr const char* kProgress = "progress";

// One description of each record serves both directions. A member that is not stored keeps its default.
class Fields {
 public:
  Fields(json& object, bool reads) : object_(object), reads_(reads) {}

  template <typename T>
  void operator()(const char* name, T& value) {
    if (!reads_ || object_.contains(name)) exchange(object_[name], value);
  }

 private:
  template <typename T>
  void exchange(json& stored, T& value) {
    if constexpr (!std::is_arithmetic_v<T>) {
      describe(Fields(stored, reads_), value);
    } else if (!reads_) {
      stored = value;
    } else {
      // JSON has no infinity.
      value = stored.is_null() ? std::numeric_limits<T>::infinity() : stored.get<T>();
    }
  }

  template <typename T>
  void exchange(json& stored, std::optional<T>& value) {
    if (reads_ && !stored.is_null()) value.emplace();
    if (value) exchange(stored, *value);
  }

  template <typename T>
  void exchange(json& stored, std::vector<T>& values) {
    if (reads_) values.resize(stored.size());
    for (size_t i = 0; i < values.size(); ++i) exchange(stored[i], values[i]);
  }

  static void describe(Fields field, ClassScores& scores) {
    field("iou", scores.iou);
    field("dice", scores.dice);
    field("soft_iou", scores.soft_iou);
    field("accuracy", scores.accuracy);
  }

  static void describe(Fields field, Scores& scores) {
    field("samples", scores.samples);
    field("loss", scores.loss);
    field("classes", scores.classes);
    field("overall", scores.overall);
    field("foreground", scores.foreground);
    field("psnr", scores.psnr);
    field("constant_predictions", scores.constant_predictions);
  }

  static void describe(Fields field, EpochRecord& record) {
    field("epoch", record.epoch);
    field("step", record.step);
    field("learning_rate", record.learning_rate);
    field("seconds", record.seconds);
    field("training", record.training);
    field("validation", record.validation);
    field("best", record.best);
  }

  static void describe(Fields field, Plateau& plateau) {
    field("best", plateau.best);
    field("stalls", plateau.stalls);
    field("cuts", plateau.cuts);
  }

  json& object_;
  bool reads_;
};

void describe(Fields field, Progress& progress) {
  field("step", progress.step);
  field("epochs", progress.epochs);
  field("last_loss", progress.last_loss);
  field("plateau", progress.plateau);
  field("best_cost", progress.best_cost);
  field("best_epoch", progress.best_epoch);
  field("epoch_seconds", progress.epoch_seconds);
  field("history", progress.history);
  field("concluded", progress.is_concluded);
}

// No word holds a NUL, and paths need not be UTF-8.
std::string ended_by_nuls(const Words& words) {
  std::string bytes;
  for (const std::string& word : words) bytes += word + '\0';
  return bytes;
}

Words words_in(const std::string& bytes) {
  Words words;
  for (size_t at = 0; at < bytes.size(); at += words.back().size() + 1) words.emplace_back(bytes.c_str() + at);
  return words;
}

}  // namespace

NamedTensors take_with_prefix(NamedTensors& tensors, std::string_view prefix) {
  NamedTensors taken;
  for (auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) taken[name.substr(prefix.size())] = std::move(tensor);
  }
  return taken;
}

void save_run(RunFolder* folder, Session& session, const Settings& recipe, const Facts& facts,
              const Progress& progress) {
  std::optional<CheckpointWriter> writer;
  if (folder != nullptr) writer.emplace(folder->place_of(kCheckpointFile));
  for (const std::string& name : session.variable_names()) {
    const Tensor value = session.variable(name);
    // Sums of gradients may overflow under loss scaling, and are not used again.
    if (!name.ends_with(kGradientSumSlot)) require_finite(name, value);
    if (writer) writer->add(text("{}{}", kVariables, name), value);
  }
  if (!writer) return;
  for (const auto& [name, words] : recipe) writer->add(text("{}{}", kRecipe, name), ended_by_nuls(words));
  for (const auto& [name, value] : facts) writer->add(text("{}{}", kFacts, name), value);
  for (const auto& [name, sums] : progress.tally.sums()) writer->add(text("{}{}", kSums, name), sums);
  json stored;
  Progress copy = progress;
  describe(Fields(stored, false), copy);
  writer->add(kProgress, stored.dump());
  writer->commit(folder->place_of(kPreviousCheckpointFile));
}

SavedRun saved_run_of(Checkpoint checkpoint) {
  SavedRun run{.progress = {.tally = Tally(take_with_prefix(checkpoint.tensors, kSums))},
               .variables = take_with_prefix(checkpoint.tensors, kVariables)};
  for (const auto& [name, value] : checkpoint.texts) {
    if (name.starts_with(kRecipe)) run.recipe[name.substr(kRecipe.size())] = words_in(value);
    if (name.starts_with(kFacts)) run.facts[name.substr(kFacts.size())] = value;
  }
  try {
    json stored = json::parse(checkpoint.texts[kProgress]);
    describe(Fields(stored, true), run.progress);
  } catch (const json::exception& error) {
    fail("the checkpoint's record of progress is damaged: {}", error.what());
  }
  return run;
}

}  // namespace ortrain
