#include "jobs/answers/json_output.h"
#include "jobs/case_table.h"
#include "jobs/commands.h"
#include "jobs/evaluator.h"
#include "jobs/predictor.h"
#include "runtime/atomic_file.h"
#include "runtime/error.h"
#include "training/run/output_guard.h"

namespace ortrain {
namespace {

std::vector<std::string> lines_of(const Scores& scores, const std::vector<std::string>& names) {
  std::vector<std::string> lines = {text("{} samples: {}", scores.samples, format_scores(scores))};
  if (!scores.overall) return lines;
  const auto add_row = [&](const std::string& name, const ClassScores& one) {
    lines.push_back(
        text("{:<20}{:>8.4f}{:>8.4f}{:>10.4f}{:>10.4f}", name, one.iou, one.dice, one.soft_iou, one.accuracy));
  };
  lines.push_back(text("{:<20}{:>8}{:>8}{:>10}{:>10}", "", "IoU", "Dice", "soft IoU", "accuracy"));
  for (size_t c = 0; c < scores.classes.size(); ++c) add_row(names[c], scores.classes[c]);
  if (scores.classes.size() > 1) add_row("overall", *scores.overall);
  if (scores.foreground) add_row("foreground", *scores.foreground);
  return lines;
}

class Evaluation final : public Job {
 public:
  Evaluation(Recipe recipe, Engine& engine, const Handover& handover)
      : recipe_(std::move(recipe)),
        engine_(engine),
        usage_(recipe_, engine),
        data_(DataOpener(engine, recipe_).open(handover.data, recipe_.images, recipe_.masks, recipe_.further)) {
    Loss& loss = recipe_.objective.loss;
    settle_task(loss, data_.examples.pairs, engine.observer());
    require_something_counted(data_, "data set");
    evaluator_.emplace(engine, data_, recipe_, usage_, demands_);
    if (!recipe_.results.per_case.empty()) {
      if (data_.stream || !engine.geometry().maps_images())
        fail("--per-case needs paths or arrays, and a model from images to images.");
      table_.emplace(data_.examples.pairs, loss.wants_classes());
      const PredictionKind kind{loss.wants_classes() ? std::optional(loss) : std::nullopt};
      predictor_.emplace(engine, table_->items(), recipe_, usage_, kind, *table_, demands_);
    }
    demands_.require_fit();
  }

  int64_t memory() const override { return demands_.peak_bytes(engine_, 0); }

  Answer run() override {
    const Scores scores = evaluator_->run();
    if (predictor_) predictor_->run();
    if (table_ && engine_.leads()) {
      make_folder(recipe_.results.per_case.parent_path());
      write_file(recipe_.results.per_case, table_->csv());
    }
    if (scores.constant_predictions) engine_.observer().warn("the model predicts one class everywhere.");
    const std::vector<std::string> names = channel_names(data_.examples.pairs);
    Answer answer{to_json(scores, names), lines_of(scores, names), measures_of(scores, names), true};
    answer.measures.push_back({"samples", static_cast<double>(scores.samples)});
    return answer;
  }

 private:
  Recipe recipe_;
  Engine& engine_;
  Usage usage_;
  OpenData data_;
  std::optional<Evaluator> evaluator_;
  std::optional<CaseTable> table_;
  std::optional<Predictor> predictor_;
};

}  // namespace

std::unique_ptr<Job> prepare_evaluation(Recipe recipe, Engine& engine, const Handover& handover) {
  if (!recipe.results.per_case.empty()) OutputGuard(files_read(recipe)).require_file_writable(recipe.results.per_case);
  return std::make_unique<Evaluation>(std::move(recipe), engine, handover);
}

}  // namespace ortrain
