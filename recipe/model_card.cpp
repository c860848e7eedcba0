#include "recipe/model_card.h"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "models/deploy/package.h"
#include "runtime/error.h"
#include "training/step/own_loss.h"

namespace ortrain {
namespace {

constexpr int kVersion = 1;
constexpr const char* kClassesKey = "ortrain.classes";
constexpr const char* kLossGraphKey = "ortrain.loss_graph";
// Each also stands alone as "ortrain.NAME", for other runtimes. Models from before the card have nothing else.
constexpr std::array kLoneSettings = {"mean", "std", "loss"};
constexpr std::array kTaskNames = {"classes", "labels", "values"};
constexpr size_t kLargestCard = 1 << 24;
constexpr int kDeepestNesting = 16;

std::string entry_of(const Metadata& metadata, const std::string& key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? "" : found->second;
}

ModelCard from_lone_entries(const Metadata& metadata) {
  ModelCard card;
  for (const std::string name : kLoneSettings) {
    if (const std::string word = entry_of(metadata, "ortrain." + name); !word.empty()) card.settings[name] = {word};
  }
  if (const std::string classes = entry_of(metadata, kClassesKey); !classes.empty())
    card.classes = data::ClassMap::deserialise(classes);
  // Only the loss told the task then.
  const Loss loss = recipe_of(kEval, card.settings).objective.loss;
  if (!card.classes && !loss.wants_classes()) card.task = data::Task::values;
  if (!card.classes && loss.has(LossKind::bce) && !loss.has(LossKind::ce)) card.task = data::Task::labels;
  if (card.classes) card.task = data::Task::classes;
  return card;
}

ModelCard from_json(const std::string& stored) {
  if (stored.size() > kLargestCard) fail("it is over {} bytes long.", kLargestCard);
  const auto json = nlohmann::json::parse(stored, [](int depth, auto, auto&) {
    if (depth > kDeepestNesting) fail("it is nested more than {} deep.", kDeepestNesting);
    return true;
  });
  if (json.at("version") != kVersion) fail("it has version {}, and needs a newer ortrain.", json["version"].dump());
  ModelCard card{.settings = json.value("options", Settings{})};
  if (json.contains("task")) {
    const auto* name = std::ranges::find(kTaskNames, json["task"].get<std::string>());
    if (name == kTaskNames.end()) fail("its task is {}, and needs a newer ortrain.", json["task"].dump());
    card.task = static_cast<data::Task>(name - kTaskNames.begin());
  }
  if (json.contains("classes")) card.classes = data::ClassMap::deserialise(json["classes"].get<std::string>());
  if (json.contains("input_range")) card.input_range = json["input_range"].get<std::pair<float, float>>();
  if (json.contains("pixels")) {
    const auto& pixels = json["pixels"];
    const auto* name = std::ranges::find(data::kPixelTypeNames, pixels.at("type").get<std::string>());
    if (name == data::kPixelTypeNames.end())
      fail("its pixels are {}, and need a newer ortrain.", pixels["type"].dump());
    card.pixels = {static_cast<data::Coding::Type>(name - data::kPixelTypeNames.begin()), pixels.at("full_scale"),
                   pixels.at("channels")};
  }
  return card;
}

// A model may come from anyone, and so sets nothing but what a card is for.
void require_harmless(const Settings& settings) {
  for (const auto& [name, words] : settings) {
    if (having(Option::kKept, kTrain, {{name, words}}).empty()) fail("it sets '{}', and needs a newer ortrain.", name);
  }
  if (!recipe_of(kTrain, settings).objective.loss.file.empty()) fail("its loss names a file.");
}

}  // namespace

ModelCard read_card(const Metadata& metadata) {
  try {
    ModelCard card = metadata.contains(kCardKey) ? from_json(metadata.at(kCardKey)) : from_lone_entries(metadata);
    for (const std::string& line : split_at('\n', entry_of(metadata, kPreparationKey))) {
      if (line.empty()) continue;
      const auto [name, word] = parse_assignment(line);
      card.settings[name] = {word};
    }
    require_harmless(card.settings);
    if (!absl::Base64Unescape(entry_of(metadata, kLossGraphKey), &card.loss_graph)) fail("its loss is damaged.");
    return card;
  } catch (const std::exception& error) {
    fail("the model's card cannot be read: {} Update ortrain, or remove the model's metadata 'ortrain.*'.",
         error.what());
  }
}

Metadata metadata_of(const ModelCard& card) {
  if (card == ModelCard{}) return {};
  nlohmann::ordered_json json = {{"version", kVersion}};
  if (card.task) json["task"] = kTaskNames.at(static_cast<size_t>(*card.task));
  if (card.classes) json["classes"] = card.classes->serialise();
  if (card.input_range) json["input_range"] = *card.input_range;
  if (card.pixels)
    json["pixels"] = {{"type", data::name_of(card.pixels->type)},
                      {"full_scale", card.pixels->full_scale},
                      {"channels", card.pixels->channels}};
  json["options"] = card.settings;
  // Empty and not absent, since saving keeps what the model came with.
  Metadata metadata = {{kCardKey, json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace)},
                       {kClassesKey, json.value("classes", "")},
                       {kLossGraphKey, absl::Base64Escape(card.loss_graph)},
                       {kPreparationKey, ""}};
  for (const std::string name : kLoneSettings)
    metadata["ortrain." + name] = card.settings.contains(name) ? print_value(card.settings.at(name)) : "";
  return metadata;
}

Recipe with_card(const Recipe& recipe, const ModelCard& card) {
  Recipe unused(recipe.command);
  const Options options = options_of(unused);
  const Settings own = settings_of(recipe);
  Settings kept = having(Option::kKept, recipe.command, card.settings);
  const auto is_replaced = [&](const std::string& name) {
    return recipe.given.contains(name) && !(own.contains(name) && kept.contains(name) && own.at(name) == kept.at(name));
  };
  for (const Option& option : options.all()) {
    if (is_replaced(option.whole)) kept.erase(option.name);
  }
  // What the card holds to no effect here, such as a loss where there are no targets, is no fault of the user's.
  Recipe all = recipe_of(recipe.command, laid_over(recipe.command, recipe.given, kept));
  const Options effects = options_of(all);
  std::erase_if(kept, [&](const auto& entry) { return !effects.find(entry.first)->has_effect(); });
  return with_own_loss(recipe_of(recipe.command, laid_over(recipe.command, recipe.given, kept)), card);
}

Recipe with_own_loss(Recipe recipe, const ModelCard& card) {
  Loss& loss = recipe.objective.loss;
  loss.task = recipe.data.task ? recipe.data.task : card.task;
  if (!loss.file.empty()) {
    loss.own = OwnLoss::read(loss.file);
  } else if (loss.has(LossKind::own) && !card.loss_graph.empty()) {
    loss.own = std::make_shared<const OwnLoss>(card.loss_graph, "the model's own loss");
  }
  return recipe;
}

}  // namespace ortrain
