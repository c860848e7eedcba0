#include "jobs/job.h"

#include <algorithm>

#include "executor/agreement.h"
#include "jobs/answers/json_output.h"
#include "jobs/commands.h"
#include "jobs/run_keeper.h"
#include "recipe/option_file.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "runtime/words.h"

namespace ortrain {
namespace {

// The options that all the ranks of a job must share.
std::string account_of(const Recipe& recipe) {
  const Settings settings = settings_of(recipe);
  const Settings local = having(Option::kLocal, recipe.command, settings);
  std::string lines;
  for (const auto& [name, words] : settings) {
    if (!local.contains(name)) lines += text("--{} {}\n", name, print_value(words));
  }
  return lines;
}

// An entry of --augment without an amount keeps the run's, as an option that is left out does.
void keep_amounts(Settings& typed, const Settings& stored) {
  if (!typed.contains("augment") || !stored.contains("augment")) return;
  Words entries = split_at(',', typed["augment"].front());
  const Words earlier = split_at(',', stored.at("augment").front());
  for (const std::string& entry : earlier) std::ranges::replace(entries, entry.substr(0, entry.find('=')), entry);
  typed["augment"] = entries == earlier ? stored.at("augment") : Words{listing(entries, SIZE_MAX)};
}

}  // namespace

Recipe resolve(Command command, Settings typed) {
  const std::filesystem::path config = recipe_of(command, typed).config;
  if (!config.empty()) typed = laid_over(command, typed, read_option_file(config, command));
  Recipe recipe = recipe_of(command, typed);
  // A run's own options say which run to resume.
  if (recipe.resume && recipe.out.empty() && config.filename() == kOptionFile) {
    typed["out"] = {config.has_parent_path() ? config.parent_path() : "."};
    recipe = recipe_of(command, typed);
    if (!is_run_folder(recipe.out)) recipe.out.clear();
  }
  if (!resumes(recipe)) return recipe;
  const Settings stored = read_saved_run(recipe.out).recipe;
  keep_amounts(typed, stored);
  return recipe_of(command, laid_over(command, typed, stored));
}

std::unique_ptr<Job> prepare(const Recipe& recipe, Engine& engine, Handover handover) {
  // A stored recipe has taken from the card all that it will.
  Recipe whole = resumes(recipe) ? with_own_loss(recipe, engine.card) : with_card(recipe, engine.card);
  require_effect(whole);
  require_agreement(engine.backend(), "the options", account_of(whole));
  if (recipe.command == kTrain) return prepare_training(std::move(whole), engine, handover);
  if (recipe.command == kEval) return prepare_evaluation(std::move(whole), engine, handover);
  if (recipe.command == kInfer) return prepare_prediction(std::move(whole), engine, std::move(handover));
  return prepare_descent(std::move(whole), engine);
}

Answer perform(const Recipe& recipe, Job& job) {
  if (!recipe.dry_run) return job.run();
  const int64_t bytes = job.memory();
  const Plan& most = job.demands().most();
  return {.json = dry_run_json(bytes, most),
          .lines = {text("it fits: {}", format_devices(most)),
                    text("the whole command will take {} of the host's memory", format_bytes(bytes))},
          .measures = {{"host_bytes", static_cast<double>(bytes)}},
          .is_the_result = true};
}

Answer perform(const Recipe& recipe, Observer& observer) {
  require_complete(recipe);
  switch (recipe.command) {
    case kProfile:
      return answer_profile(recipe, observer);
    case kInspect:
      return answer_inspect(recipe, observer);
    case kDevices:
      return answer_devices();
    case kExport:
      return export_model(recipe, observer);
    case kNewUNet:
      return make_unet(recipe);
    case kNewCells:
      return make_cells(recipe);
    case kNewRecipe:
      return make_recipe(recipe, observer);
    default:
      Engine engine(recipe, observer);
      const std::unique_ptr<Job> job = prepare(recipe, engine);
      observer.work_begins();
      return perform(recipe, *job);
  }
}

}  // namespace ortrain
