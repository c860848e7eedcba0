// `new recipe`: from a data set to a network and the options to train it with.
#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "jobs/answers/json_output.h"
#include "jobs/commands.h"
#include "jobs/profile.h"
#include "recipe/choose.h"
#include "runtime/atomic_file.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "training/run/output_guard.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

constexpr const char* kNetworkFile = "network.onnx";

// Fills in the recipe's data from nnU-Net's layout, and tells whether they are CT.
bool read_layout(Recipe& recipe) {
  const fs::path file = recipe.choosing.dataset / "dataset.json";
  recipe.images = recipe.choosing.dataset / "imagesTr";
  recipe.masks = recipe.choosing.dataset / "labelsTr";
  std::error_code error;
  if (file_size(file, error) > 64 * kMiB)
    fail("cannot read '{}', which nnU-Net's layout has, up to 64 MiB. Give --images and --masks instead.",
         file.string());
  try {
    const auto json = nlohmann::json::parse(std::ifstream(file));
    std::map<int64_t, std::string> names;
    for (const auto& [key, value] : json.at("labels").items()) {
      if (value.is_array()) fail("'{}' joins labels into regions. Give --images and --masks instead.", file.string());
      // The Medical Segmentation Decathlon has the numbers as keys.
      const bool is_reversed = value.is_string() && to_number<int64_t>(key);
      const std::string word = is_reversed ? key : value.is_string() ? value.get<std::string>() : value.dump();
      std::string name = is_reversed ? value.get<std::string>() : key;
      std::ranges::replace_if(name, [](char letter) { return letter == ',' || letter == ';' || letter == '='; }, ' ');
      int64_t label = 0;
      parse_value(word, label);
      if (name != "ignore") names[label] = name;
      if (name == "ignore" && recipe.data.ignore_label.empty()) recipe.data.ignore_label = word;
    }
    Words classes;
    for (const auto& [label, name] : names) classes.push_back(text("{}={}", name, label));
    if (recipe.data.classes.empty()) recipe.data.classes = print_value(classes);
    const auto channels = json.value("channel_names", json.value("modality", nlohmann::json::object()));
    return channels.size() == 1 && lower_case(channels.begin()->get<std::string>()) == "ct";
  } catch (const Error&) {
    throw;
  } catch (const std::exception& fault) {
    fail("'{}' is not as nnU-Net has it: {}. Mend it, or give --images and --masks.", file.string(), fault.what());
  }
}

// With no model to go by, everything is read as volumes, with the channels that it has.
DataTraits traits_of(const Recipe& recipe, Observer& observer) {
  data::DatasetOptions options;
  options.input.rank = options.target.rank = 5;
  options.masks = recipe.data.task != data::Task::values;
  options.task = recipe.data.task;
  options.classes = recipe.data.classes;
  options.ignore_label = recipe.data.ignore_label;
  options.skip_unpaired = recipe.data.skip_unpaired;
  options.accept_guessed_pairs = recipe.data.guess_pairs;
  options.ignore_geometry = recipe.data.ignore_geometry;
  options.cache_bytes = 0;
  const data::Dataset pairs(recipe.images, recipe.masks, options);
  for (const std::string& warning : pairs.warnings()) observer.warn(warning);
  return {pairs.survey(), pairs.task(), pairs.options().target.channels, pairs.size()};
}

// On the recipe's devices, with the network in `file`.
std::optional<double> time_step(const Trial& trial, Recipe recipe, const fs::path& file) {
  constexpr int64_t kSteps = 9;
  write_unet(file, trial.network);
  recipe.model = file;
  Observer deaf;
  Engine engine(recipe, deaf);
  if (!engine.is_alone()) fail("`new recipe` runs in one process. Start it without mpirun or srun.");
  const ProfileOptions step{.size = trial.size, .batch = trial.batch, .runs = kSteps};
  if (fullness_at_full_speed(profiled_graph(engine, step), engine.backend(), recipe.execution.plan) > 1)
    return std::nullopt;
  return profile(engine, step).step_seconds;
}

}  // namespace

Answer make_recipe(Recipe recipe, Observer& observer) {
  constexpr double kMostMinutes = 1e6;
  const ChoosingOptions& choosing = recipe.choosing;
  if (choosing.dataset.empty() && (recipe.images.empty() || recipe.masks.empty()))
    throw UsageError("give --dataset, or --images and --masks.");
  if (!(choosing.minutes > 0 && choosing.minutes <= kMostMinutes))
    fail("--minutes must be above 0, and at most {:.0f}.", kMostMinutes);
  const fs::path network = recipe.out / kNetworkFile;
  const fs::path options = recipe.out / kOptionFile;
  for (const fs::path& file : {network, options}) {
    OutputGuard(files_read(recipe)).require_file_writable(file);
    require_free(file, recipe);
  }
  const bool is_ct = !choosing.dataset.empty() && read_layout(recipe);
  DataTraits traits = traits_of(recipe, observer);
  traits.has_absolute_values = is_ct;

  make_folder(recipe.out);
  const AtomicFile scratch(recipe.out / "trial.onnx");
  Choice choice = choose_recipe(traits, choosing.minutes,
                                [&](const Trial& trial) { return time_step(trial, recipe, scratch.temporary()); });
  choice.network.seed = recipe.load.seed;
  const int64_t parameters = write_unet(network, choice.network);
  // What was given, or follows from the layout, goes for training too.
  Settings settings = settings_of(recipe);
  const Settings usual = settings_of(Recipe(kNewRecipe));
  std::erase_if(settings, [&](const auto& entry) {
    return usual.contains(entry.first) && usual.at(entry.first) == entry.second;
  });
  settings.merge(choice.settings);
  settings["model"] = {print_value(network)};
  write_file(options, "# Train with: ortrain train --config THIS-FILE --out FOLDER\n" +
                          format_options(kTrain, settings, choice.reasons));
  return {written_json(recipe.out, "parameters", parameters),
          {choice.reasons.at("model"), choice.reasons.at("steps"),
           text("{}: read it, and train by `ortrain train --config` with it", options.string())}};
}

}  // namespace ortrain
