#include "jobs/answers/json_output.h"
#include "jobs/commands.h"
#include "jobs/predictor.h"
#include "jobs/result_files.h"
#include "models/imported_model.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// How many of the input's pixels one of the output covers.
std::vector<double> pixel_factors(const SizeRules& sizes) {
  std::vector<double> factors;
  if (!sizes.maps_images()) return factors;
  for (const AxisRelation& axis : sizes.relations()) factors.push_back(static_cast<double>(axis.down) / axis.up);
  return factors;
}

class Predicting final : public Job {
 public:
  Predicting(Recipe recipe, Engine& engine, Handover handover)
      : recipe_(std::move(recipe)),
        engine_(engine),
        usage_(recipe_, engine),
        items_(handover.items.empty()
                   ? data::open_all_images(recipe_.inputs, layout_for(engine.model(), recipe_.data.images))
                   : std::move(handover.items)) {
    for (const std::string& note : engine.model().imported().inference_notes) engine.observer().note(note);
    const Port& output = engine.model().outputs().front();
    const bool to_tensor = handover.destination != nullptr || is_npy_name(recipe_.out) || !output.is_image();
    data::OutputOptions look = look_of(recipe_, engine, to_tensor);
    const bool shows_classes = look.rendering != data::Rendering::values;
    if (shows_classes) require_softmax_over_classes(first_output_of(engine.model()));
    // A mixture's classes follow from the mean of its probabilities.
    const bool probabilities =
        look.rendering == data::Rendering::probabilities || (shows_classes && !usage_.mixture().is_plain());
    if (probabilities) look.logits = false;
    if (handover.destination != nullptr) {
      handover.destination->expect(items_, look);
    } else if (to_tensor && look.rendering == data::Rendering::mask) {
      fail("a .npy file holds values or probabilities. For masks, use --out with a folder or an image.");
    } else {
      files_ = make_result_files(items_, output, recipe_, look, pixel_factors(engine.geometry()));
    }
    // From tensors to a tensor, the output is the model's own.
    const PredictionKind kind{
        .probabilities_of = probabilities ? std::optional(learnt_loss(engine.card)) : std::nullopt,
        .covers_images = !(to_tensor && std::ranges::all_of(items_, &data::Item::is_tensor))};
    predictor_.emplace(engine, items_, recipe_, usage_, kind, files_ ? *files_ : *handover.destination, demands_);
    demands_.require_fit();
  }

  int64_t memory() const override { return demands_.peak_bytes(engine_, 0); }

  Answer run() override {
    predictor_->run();
    return {written_json(recipe_.out, "samples", std::ssize(items_)),
            {text("{}: {} predicted", recipe_.out.string(), items_.size())},
            {{"samples", static_cast<double>(items_.size())}}};
  }

 private:
  Recipe recipe_;
  Engine& engine_;
  Usage usage_;
  data::ImageSet items_;
  std::unique_ptr<Destination> files_;
  std::optional<Predictor> predictor_;
};

}  // namespace

std::unique_ptr<Job> prepare_prediction(Recipe recipe, Engine& engine, Handover handover) {
  return std::make_unique<Predicting>(std::move(recipe), engine, std::move(handover));
}

}  // namespace ortrain
