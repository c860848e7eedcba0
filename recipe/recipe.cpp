#include "recipe/recipe.h"

#include <algorithm>

#include "runtime/error.h"

namespace ortrain {
namespace {

// "none" takes back what a file, a run or a model would give, where having nothing is the default.
bool is_taken_back(const Option& option, const Words& words) {
  return words == Words{"none"} && !option.is(Option::kPath) && option.print().empty();
}

bool is_on(const Settings& settings, const std::string& name) {
  const auto found = settings.find(name);
  return found != settings.end() && found->second != Words{"false"} && found->second != Words{"none"};
}

Recipe parsed(Command command, const Settings& settings) {
  Recipe recipe(command);
  recipe.given = settings;
  const Options options = options_of(recipe);
  for (const auto& [name, words] : settings) {
    const Option* option = options.find(name);
    if (option == nullptr) fail("this ortrain has no option --{}. What holds it needs a newer ortrain.", name);
    if (is_taken_back(*option, words)) continue;
    try {
      for (const std::string& word : words) option->parse(word);
    } catch (const UsageError& error) {
      throw UsageError(text("{}: {}.", option->shown_name(), error.what()));
    }
  }
  return recipe;
}

}  // namespace

Recipe::Recipe(Command command) : command(command) {
  if (command == kProfile || command == kInspect) batch = 1;
  if (command == kProfile) steps = 3;
  if (command == kOptimize) steps = 100;
}

Recipe recipe_of(Command command, const Settings& settings) {
  Recipe recipe = parsed(command, settings);
  const Options options = options_of(recipe);
  for (const Option& option : options.all()) {
    for (const std::string& rival : option.rivals) {
      if (is_on(settings, option.name) && is_on(settings, rival))
        throw UsageError(text("give --{} or --{}, not both.", option.name, rival));
    }
  }
  return recipe;
}

Settings settings_of(Recipe recipe) {
  Settings settings;
  const Options options = options_of(recipe);
  for (const Option& option : options.all()) {
    if (option.is(Option::kUnrecorded) || !option.has_effect()) continue;
    Words words = option.print();
    // Or else the model's card would fill the gap.
    if (words.empty() && option.is(Option::kKept) && recipe.given.contains(option.name)) words = {"none"};
    if (!words.empty()) settings[option.name] = std::move(words);
  }
  return settings;
}

Settings having(Option::Trait trait, Command command, Settings settings) {
  Recipe recipe(command);
  const Options options = options_of(recipe);
  std::erase_if(settings, [&](const auto& entry) {
    const Option* option = options.find(entry.first);
    return option == nullptr || !option->is(trait);
  });
  return settings;
}

Settings laid_over(Command command, const Settings& upper, Settings lower) {
  Recipe alone = parsed(command, lower);
  const Options before = options_of(alone);
  for (const Option& option : before.all()) {
    for (const std::string& rival : option.rivals) {
      if (is_on(upper, option.name)) lower.erase(rival);
      if (is_on(upper, rival)) lower.erase(option.name);
    }
  }
  Settings merged = upper;
  merged.merge(lower);
  Recipe together = parsed(command, merged);
  const Options after = options_of(together);
  for (const Option& option : after.all()) {
    if (!upper.contains(option.name) && !option.has_effect() && before.find(option.name)->has_effect())
      merged.erase(option.name);
  }
  return merged;
}

void require_complete(Recipe recipe) {
  const Options options = options_of(recipe);
  for (const Option& option : options.all()) {
    if (option.is(Option::kRequired) && option.print().empty())
      throw UsageError(text("{} is required.", option.shown_name()));
  }
}

void require_effect(Recipe recipe) {
  const Options options = options_of(recipe);
  for (const Option& option : options.all()) {
    if (is_on(recipe.given, option.name) && !option.has_effect())
      fail("--{} has no effect without {}. Give that too, or leave it out.", option.name, option.condition);
  }
}

std::vector<std::filesystem::path> files_read(Recipe recipe) {
  std::vector<std::filesystem::path> files = {recipe.objective.loss.file};
  const Options options = options_of(recipe);
  for (const Option& option : options.all()) {
    if (!option.is(Option::kRead)) continue;
    for (const std::string& word : option.print())
      files.emplace_back(option.placeholder.starts_with("NAME=") ? parse_assignment(word).second : word);
  }
  return files;
}

}  // namespace ortrain
