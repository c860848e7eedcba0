// Walks the table of options, so that a new row is tested by being there.
#include <gtest/gtest.h>

#include <fstream>

#include "backends/cpu/backend.h"
#include "recipe/model_card.h"
#include "recipe/option_file.h"
#include "tests/support/support.h"
#include "training/run/saved_run.h"

namespace ortrain {
namespace {

// Add a word here if a new kind of option takes none of them.
const Words kWords = {"true",  "7",      "0.375",  "24x40", "a=b",    "flip",     "dice",
                      "sgd",   "direct", "bf16",   "grid",  "step",   "focal",    "zscore",
                      "lbfgs", "xyz",    "a*=0.5", "0:9",   "values", "instance", "linear"};

// Settings in which the option has an effect, and a value other than its default.
std::optional<Settings> setting_of(const std::string& name) {
  const Settings enablers[] = {{},
                               {{"optimizer", {"sgd"}}, {"momentum", {"0.5"}}},
                               {{"optimizer", {"adamw"}}},
                               {{"schedule", {"step"}}},
                               {{"schedule", {"plateau"}}},
                               {{"loss", {"focal"}}},
                               {{"crop", {"8x8"}}},
                               {{"accumulate", {"2"}}},
                               {{"folds", {"5"}}},
                               {{"val-split", {"0.5"}}}};
  for (const Settings& enabler : enablers) {
    Recipe recipe = recipe_of(kTrain, enabler);
    const Options options = options_of(recipe);
    const Option& option = *options.find(name);
    const Words usual = option.print();
    for (const std::string& word : option.has_effect() ? kWords : Words{}) {
      try {
        option.parse(word);
      } catch (const std::runtime_error&) {
        continue;
      }
      if (option.print() != usual) return laid_over(kTrain, {{name, {word}}}, enabler);
    }
  }
  return std::nullopt;
}

Settings through_a_checkpoint(const Settings& settings) {
  const testing::ScratchFolder scratch;
  const auto backend = make_cpu_backend({"cpu:0"}, {.threads = 1});
  Session session(*backend, {});
  RunFolder folder(scratch.path(), Earlier::refuse);
  save_run(&folder, session, settings, {}, {});
  return saved_run_of(*latest_checkpoint(scratch.path())).recipe;
}

TEST(OptionTable, EveryOptionSurvivesWritingReadingAndResuming) {
  const testing::ScratchFolder folder;
  Recipe defaults(kTrain);
  const Options options = options_of(defaults);
  for (const Option& option : options.all()) {
    if (option.is(Option::kUnrecorded)) continue;
    SCOPED_TRACE(option.name);
    const std::optional<Settings> typed = setting_of(option.name);
    ASSERT_TRUE(typed);
    const Settings recorded = settings_of(recipe_of(kTrain, *typed));

    std::ofstream(folder / "options.toml") << format_options(kTrain, recorded);
    EXPECT_EQ(settings_of(recipe_of(kTrain, read_option_file(folder / "options.toml", kTrain))), recorded);
    const Settings resumed = laid_over(kTrain, {{"resume", {"true"}}}, through_a_checkpoint(recorded));
    EXPECT_EQ(settings_of(recipe_of(kTrain, resumed)), recorded);

    const ModelCard card = read_card(metadata_of({.settings = having(Option::kKept, kTrain, recorded)}));
    Settings remembered = settings_of(with_card(Recipe(kTrain), card));
    EXPECT_EQ(remembered[option.name] == recorded.at(option.name), option.is(Option::kKept));
  }
}

TEST(OptionTable, RowsAreDistinctAndNameOnlyRowsThatExist) {
  for (const Command command :
       {kTrain, kEval, kInfer, kOptimize, kProfile, kInspect, kNewUNet, kNewCells, kNewRecipe, kExport}) {
    Recipe defaults(command);
    const Options options = options_of(defaults);
    for (const Option& option : options.all()) {
      EXPECT_EQ(options.find(option.name), &option) << option.name;
      for (const std::string& rival : option.rivals) EXPECT_NE(options.find(rival), nullptr) << rival;
      EXPECT_TRUE(option.whole.empty() || options.find(option.whole) != nullptr) << option.name;
    }
  }
}

}  // namespace
}  // namespace ortrain
