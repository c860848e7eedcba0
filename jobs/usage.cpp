#include "jobs/usage.h"

#include "models/summary.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// All members are fed one input, and their channels are averaged one by one.
std::shared_ptr<const FixedModel> open_member(const std::filesystem::path& file, const Engine& engine) {
  Model model(file);
  const ModelCard card = read_card(model.metadata());
  const auto preparation_of = [](const ModelCard& any) { return having(Option::kKept, kInfer, any.settings); };
  const auto labels_of = [](const ModelCard& any) {
    std::vector<data::Label> labels;
    for (int index = 0; any.classes && index < std::ssize(any.classes->classes); ++index)
      labels.push_back(any.classes->label_for(index));
    return labels;
  };
  const bool are_trained = card.task && engine.card.task;
  if (preparation_of(card) != preparation_of(engine.card) || model.inputs().size() != engine.model().inputs().size() ||
      (are_trained && (card.task != engine.card.task || labels_of(card) != labels_of(engine.card)))) {
    fail(
        "'{}' has other inputs, another preparation or other classes than the first model of the --ensemble. `ortrain "
        "inspect` shows their cards. Use models that were trained alike.",
        file.string());
  }
  return std::make_shared<const FixedModel>(std::move(model));
}

}  // namespace

Usage::Usage(const Recipe& recipe, Engine& engine) : sizes_(engine.geometry()) {
  const UsageOptions& options = recipe.usage;
  const Port& input = engine.model().inputs().front();
  if (!(options.overlap >= 0 && options.overlap <= 0.9)) fail("--overlap must be from 0 to 0.9.");
  mixture_.mirrors = options.mirrors;
  if (options.mirrors && !input.is_image()) fail("--tta flip is for images, and the model's '{}' is none.", input.name);
  for (const std::filesystem::path& file : options.ensemble) mixture_.members.push_back(open_member(file, engine));
  if (recipe.command != kTrain && !options.any_range) range_ = engine.card.input_range;

  // Statistics over a whole image are not those that the model has met in crops.
  Shape size = recipe.command == kTrain ? recipe.crop : recipe_of(kTrain, engine.card.settings).crop;
  follows_training_ = options.window.empty();
  if (follows_training_ && (size.empty() || !sizes_.maps_images() || !has_image_wide_statistics(engine.model())))
    return;
  if (options.window == "whole") return;
  if (!follows_training_) size = parse_size(options.window);
  if (!sizes_.maps_images() || std::ssize(size) != input.spatial_rank())
    fail("--window {} needs a model from images with as many axes to such images.", print_size(size));
  window_ = sizes_.plain_frame(size);
  if (!window_) fail("--window {} is too large: {}.", print_size(size), sizes_.why_baked_in());
}

std::optional<Frame> Usage::window_for(const Shape& extent, bool covers) const {
  if (window_ || !sizes_.maps_images() || (covers ? sizes_.covering_frame(extent) : sizes_.plain_frame(extent)))
    return window_;
  return sizes_.window();
}

std::string Usage::why_windows() const {
  if (!window_) return sizes_.why_baked_in();
  const std::string size = print_size(shape_of(window_->input));
  return follows_training_ ? text("the model takes statistics over its whole input, and has learnt on {}", size)
                           : text("--window is {}", size);
}

// It goes by the bulk of the values, since single pixels may be anything.
void Usage::require_in_range(const data::Moments& values, const std::string& name) const {
  if (!range_ || values.count == 0 || range_->first == range_->second) return;
  const auto [low, high] = *range_;
  const double leeway = 2.0 * (high - low);
  const double reach = values.deviation();
  const bool is_outside = std::max<double>(values.mean() - reach, values.low) < low - leeway ||
                          std::min<double>(values.mean() + reach, values.high) > high + leeway;
  const bool is_scaled_down = high >= 32 && values.low >= 0 && values.high <= 1 && values.high > values.low;
  if (!is_outside && !is_scaled_down) return;
  fail(
      "the model gets values from {:.4g} to {:.4g} for {}, but was trained on the range {:.4g} to {:.4g}. Files of 8 "
      "and "
      "16 bits are scaled to 0..1, and floats are not: save it as the training images were, bring it to their scale by "
      "--mean and --std, or accept it by --any-range.",
      values.low, values.high, name, low, high);
}

Loss learnt_loss(const ModelCard& card) {
  Loss loss = recipe_of(kTrain, card.settings).objective.loss;
  loss.task = card.task;
  return loss;
}

}  // namespace ortrain
