// What a trained model remembers of how it was trained. docs/formats.md defines how it is stored.
#pragma once

#include "data/cases/task.h"
#include "recipe/recipe.h"

namespace ortrain {

inline constexpr const char* kCardKey = "ortrain.card";

// All is absent for a model that was not trained here.
struct ModelCard {
  std::optional<data::Task> task;
  std::optional<data::ClassMap> classes;
  Settings settings;  // Of the options that are kept: the preparation, the crop and the whole loss.
  // The lowest and the highest value that the network was fed.
  std::optional<std::pair<float, float>> input_range;
  std::optional<data::PixelType> pixels;  // Of the training files.
  std::string loss_graph;                 // The content of the ONNX file, if the loss is the user's own.

  bool operator==(const ModelCard&) const = default;
};

// Throws an Error if the card is damaged, or from a newer ortrain.
ModelCard read_card(const Metadata& metadata);
// The entries to add to a model's metadata. None for an empty card.
Metadata metadata_of(const ModelCard& card);

// The recipe with the card's settings in place of those that it was not given, and with its own loss read.
Recipe with_card(const Recipe& recipe, const ModelCard& card);

// The same without the settings, for a recipe that has taken them before.
Recipe with_own_loss(Recipe recipe, const ModelCard& card);

}  // namespace ortrain
