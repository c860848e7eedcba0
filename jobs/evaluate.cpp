#include "jobs/answers/json_output.h"
#include "jobs/commands.h"
#include "jobs/evaluator.h"
#include "runtime/error.h"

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
  return lines;
}

class Evaluation final : public Job {
 public:
  Evaluation(const Recipe& recipe, Engine& engine, const Handover& handover)
      : engine_(engine),
        data_(DataOpener(engine, recipe).open(handover.data, recipe.images, recipe.masks, recipe.further)),
        evaluator_(engine, data_, recipe, demands_) {
    tell_classes(engine, data_.examples.pairs);
    require_something_counted(data_, "data set");
    demands_.require_fit();
  }

  int64_t memory() const override { return demands_.peak_bytes(engine_, 0); }

  Answer run() override {
    const Scores scores = evaluator_.run();
    if (scores.constant_predictions) engine_.observer().warn("the model predicts one class everywhere.");
    const std::vector<std::string> names = channel_names(data_.examples.pairs);
    Answer answer{to_json(scores, names), lines_of(scores, names), measures_of(scores, names), true};
    answer.measures.push_back({"samples", static_cast<double>(scores.samples)});
    return answer;
  }

 private:
  Engine& engine_;
  OpenData data_;
  Evaluator evaluator_;
};

}  // namespace

std::unique_ptr<Job> prepare_evaluation(const Recipe& recipe, Engine& engine, const Handover& handover) {
  return std::make_unique<Evaluation>(recipe, engine, handover);
}

}  // namespace ortrain
