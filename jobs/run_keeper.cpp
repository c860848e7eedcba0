#include "jobs/run_keeper.h"

#include <algorithm>

#include "executor/agreement.h"
#include "recipe/option_file.h"
#include "runtime/atomic_file.h"
#include "runtime/error.h"
#include "training/run/version1.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

Earlier earlier_of(const Recipe& recipe) {
  return recipe.resume ? Earlier::resume : recipe.overwrite ? Earlier::overwrite : Earlier::refuse;
}

[[noreturn]] void refuse_change(const std::string& what, const std::string& was, const std::string& is) {
  fail(
      "cannot resume: {} was {} and is now {}. Give what the run began with, or train its last.onnx with another "
      "--out.",
      what, was, is);
}

// Gives a line for each option that has changed and may.
std::vector<std::string> require_same_run(const SavedRun& stored, Recipe recipe, const Facts& facts) {
  const Settings settings = settings_of(recipe);
  const auto shown = [](const Settings& all, const std::string& name) {
    return all.contains(name) ? print_value(all.at(name)) : "none";
  };
  std::vector<std::string> changes;
  const Options options = options_of(recipe);
  for (const Option& option : options.all()) {
    const std::string was = shown(stored.recipe, option.name);
    const std::string is = shown(settings, option.name);
    if (was == is) continue;
    if (option.is(Option::kFixed)) refuse_change(option.shown_name(), was, is);
    changes.push_back(text("{} was {} and is now {}", option.shown_name(), was, is));
  }
  for (const auto& [name, value] : facts) {
    if (stored.facts.contains(name) && stored.facts.at(name) != value)
      refuse_change(name, stored.facts.at(name), value);
  }
  return changes;
}

bool has_weights_of(Engine& engine, const NamedTensors& variables) {
  return std::ranges::all_of(engine.model().variable_names(), [&](const std::string& name) {
    return variables.contains(name) && variables.at(name).shape() == engine.session().variable(name).shape();
  });
}

}  // namespace

SavedRun read_saved_run(const fs::path& folder) {
  Checkpoint checkpoint = latest_checkpoint(folder).value();
  const fs::path options = saved_file(folder, kOptionFile);
  SavedRun run = checkpoint.version > 1
                     ? saved_run_of(std::move(checkpoint))
                     : migrated_from_version1(std::move(checkpoint),
                                              exists(options) ? read_option_file(options, kTrain) : Settings{});
  run.recipe = settings_of(recipe_of(kTrain, run.recipe));
  return run;
}

bool resumes(const Recipe& recipe) { return recipe.resume && !recipe.out.empty() && holds_checkpoint(recipe.out); }

void require_resumable(const Recipe& recipe, const Facts& facts, Engine& engine) {
  if (!resumes(recipe)) return;
  for (const std::string& change : require_same_run(read_saved_run(recipe.out), recipe, facts))
    engine.observer().note(change);
}

void require_free_to_write(const Recipe& recipe) {
  if (recipe.out.empty()) return;
  require_inputs_safe(recipe.out, earlier_of(recipe), files_read(recipe));
  require_usable(recipe.out, earlier_of(recipe));
}

RunKeeper::RunKeeper(const Recipe& recipe, Facts facts, Engine& engine, std::function<double()> validate)
    : recipe_(recipe),
      settings_(settings_of(recipe)),
      facts_(std::move(facts)),
      engine_(engine),
      validate_(std::move(validate)) {
  if (recipe.out.empty()) return;
  if (engine.leads()) folder_.emplace(recipe.out, earlier_of(recipe));
  has_best_file_ = leaders_choice(engine.backend(), recipe.resume && exists(recipe.out / kBestModelFile));
  if (has_best_file_) stored_best();
  if (resumes(recipe)) {
    // Again, now that no other run can write there.
    SavedRun stored = read_saved_run(recipe.out);
    require_same_run(stored, recipe, facts_);
    if (!has_weights_of(engine, stored.variables)) {
      fail(
          "cannot resume: the checkpoint is of another model. Give the one that the run began with, or another --out.");
    }
    engine.reset_optimizer();
    engine.set_weights(std::move(stored.variables));
    start_ = std::move(stored.progress);
    engine.observer().note(text("resuming after step {}", start_.step));
  }
  require_agreement(engine.backend(), "where to begin", text("step {}", start_.step));
}

void RunKeeper::begin(const RunStart& start, std::optional<Previewer> previewer) {
  constexpr size_t kMostNamesRecorded = 1000;
  if (!folder_) return;
  option_file_ =
      text("{} --config THIS-FILE --out FOLDER\n", kOptionFileOpening) + format_options(kTrain, settings_) +
      format_facts({{"ortrain", ORTRAIN_VERSION},
                    {"devices", format_devices(start.plan)},
                    {"hardware", start.hardware},
                    {"precision", name_of(start.precision)},
                    {"held-out", start.held_out.empty() ? "none" : listing(start.held_out, kMostNamesRecorded)}});
  // Those of a resumed run stay until there is a checkpoint to go with the new ones.
  if (start_.step == 0) save_options();
  report_.emplace(engine_.observer(), *folder_, start, settings_.at("loss").front(), std::move(previewer));
}

void RunKeeper::save(const Progress& progress) {
  save_run(folder_ ? &*folder_ : nullptr, engine_.session(), settings_, facts_, progress);
  if (recipe_.out.empty()) return;
  engine_.with_averages([&] { save_model(kLastModelFile); });
  save_options();
  if (folder_) folder_->publish();
}

void RunKeeper::keep_best(double cost) {
  if (recipe_.out.empty()) {
    if (recipe_.validation.patience > 0) best_weights_ = engine_.weights();
    return;
  }
  if (has_best_file_ && !best_file_cost_) engine_.with_weights(stored_best(), [&] { best_file_cost_ = validate_(); });
  if (has_best_file_ && cost >= *best_file_cost_) return;
  save_model(kBestModelFile);
  has_best_file_ = true;
  best_file_cost_ = cost;
}

void RunKeeper::restore_best() {
  // The others wait here until the leader has written the file.
  if (leaders_choice(engine_.backend(), has_best_file_)) best_weights_ = stored_best();
  engine_.set_weights(std::move(best_weights_));
}

NamedTensors RunKeeper::stored_best() const {
  const fs::path file = recipe_.out / kBestModelFile;
  Model model(file, {.outputs = recipe_.load.outputs});
  NamedTensors weights = model.take_variables();
  const auto fixed_part = [](const ModelCard& card) { return having(Option::kFixed, kTrain, card.settings); };
  const bool is_comparable =
      holds_checkpoint(recipe_.out) || fixed_part(read_card(model.metadata())) == fixed_part(engine_.card);
  if (!is_comparable || !has_weights_of(engine_, weights)) {
    fail("'{}' is of another model or recipe. Move it, replace it by --overwrite, or choose another --out.",
         file.string());
  }
  return weights;
}

// A process that does not lead has no folder, and only helps to fetch the weights.
void RunKeeper::save_model(const char* name) { engine_.save(folder_ ? folder_->place_of(name) : recipe_.out / name); }

void RunKeeper::save_options() {
  if (folder_) write_file(folder_->place_of(kOptionFile), option_file_);
}

}  // namespace ortrain
