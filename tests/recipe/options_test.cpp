#include <gtest/gtest.h>

#include "recipe/model_card.h"
#include "recipe/option_file.h"
#include "runtime/atomic_file.h"
#include "tests/support/support.h"

namespace ortrain {
namespace {

using testing::expect_error;

class OptionFileTest : public ::testing::Test {
 protected:
  Settings read(const std::string& bytes) const {
    write_file(folder / "options.toml", bytes);
    return read_option_file(folder / "options.toml", kTrain);
  }

  testing::ScratchFolder folder;
};

TEST_F(OptionFileTest, ReadsUtf8AndRefusesOtherEncodings) {
  const Settings expected = {{"masks", {"C:\\été – 1"}}, {"lr", {"0.01"}}};
  EXPECT_EQ(read("targets = 'C:\\été – 1'\nlr = 1e-2\n"), expected);
  EXPECT_EQ(read("\xef\xbb\xbftargets = 'C:\\été – 1'\r\nlr = 1e-2"), expected);
  expect_error([&] { read("targets = 'C:\\\xe9t\xe9'\r\n"); }, {"options.toml", "UTF-8"});
  expect_error([&] { read(std::string("\xff\xfel\0r\0=\0001\0", 10)); }, {"options.toml", "UTF-8"});
}

TEST_F(OptionFileTest, ArraysAreListsOrRepetitions) {
  const Recipe recipe = recipe_of(kTrain, read("mean = [0.5, 0.25]\nfreeze_bn = true\nfreeze = ['a,b', 'c']"));
  EXPECT_EQ(recipe.data.images.mean, (std::vector<float>{0.5, 0.25}));
  EXPECT_FALSE(recipe.mode.batch_statistics);
  EXPECT_EQ(recipe.load.freeze, (Words{"a,b", "c"}));
}

TEST_F(OptionFileTest, FaultsNameTheirLine) {
  expect_error([&] { read("lr = 1\nmaks = 'x'"); }, {"line 2", "'maks'", "--masks"});
  expect_error([&] { read("masks = \"C:\\Users\""); }, {"line 1", "single quotes"});
  expect_error([&] { read("masks = 'a'\ntargets = 'b'"); }, {"twice"});
  expect_error([&] { read("lr = " + std::string(100000, '[')); }, {"line 1"});
}

TEST_F(OptionFileTest, AwkwardWordsReadBack) {
  const Settings given = {{"masks", {"/a \"b\"\\\n"}},
                          {"freeze", {"007", "x*", "1.50", "true", "inf", "-0"}},
                          {"lr", {"0.123456789012345"}},
                          {"epsilon", {"1e-08"}},
                          {"beta1", {"0.9"}},
                          {"seed", {"18446744073709551615"}}};
  EXPECT_EQ(read(format_options(kTrain, given, {{"lr", "a reason"}}) + format_facts({{"ortrain", "1"}})), given);
}

TEST(Options, SizesAreHeightFirst) {
  EXPECT_EQ(parse_size("32x48"), (Shape{32, 48}));
  EXPECT_EQ(parse_size("4X5x6"), (Shape{4, 5, 6}));
  for (const char* wrong : {"", "32x", "0x4", "-1x4", "axb", "99999999999999999999x1"}) {
    EXPECT_THROW(parse_size(wrong), UsageError) << wrong;
  }
}

TEST(Options, AnUpperLayerOverrulesRivalsAndWhatItLeavesIdle) {
  const Settings lower = {{"epochs", {"3"}}, {"beta1", {"0.8"}}, {"crop", {"8x8"}}, {"lr", {"0.5"}}};
  const Settings upper = {{"steps", {"7"}}, {"optimizer", {"sgd"}}, {"crop", {"none"}}};
  const Recipe recipe = recipe_of(kTrain, laid_over(kTrain, upper, lower));
  EXPECT_FALSE(recipe.epochs);
  EXPECT_FALSE(recipe.given.contains("beta1"));
  EXPECT_TRUE(recipe.crop.empty());
  EXPECT_EQ(recipe.schedule.rate, 0.5);
}

TEST(ModelCard, SurvivesTheMetadataAndYieldsToWhatIsTyped) {
  const ModelCard card{.task = data::Task::classes,
                       .classes = data::ClassMap::parse("sky=0,land=255"),
                       .settings = {{"loss", {"focal"}},
                                    {"focal-gamma", {"1"}},
                                    {"class-weights", {"1,5"}},
                                    {"resize", {"8x8"}},
                                    {"crop", {"4x4"}}},
                       .input_range = std::pair(-1.5F, 0.1F)};
  EXPECT_EQ(read_card(metadata_of(card)), card);

  const auto taken = [&](Command command, const Settings& typed) { return with_card(recipe_of(command, typed), card); };
  EXPECT_EQ(taken(kEval, {}).objective.loss.focal_gamma, 1);
  EXPECT_EQ(taken(kEval, {{"loss", {"focal"}}}).objective.loss.class_weights.size(), 2);
  EXPECT_TRUE(taken(kEval, {{"loss", {"dice"}}}).objective.loss.class_weights.empty());
  EXPECT_EQ(taken(kTrain, {}).crop, (Shape{4, 4}));
  EXPECT_TRUE(taken(kInfer, {{"resize", {"none"}}}).data.images.resize.empty());
  EXPECT_TRUE(taken(kOptimize, {}).objective.loss.terms.empty());
}

TEST(ModelCard, OneThatCannotBeTrustedIsRefused) {
  const auto refused = [](const std::string& stored, std::string_view cause) {
    expect_error([&] { read_card({{kCardKey, stored}}); }, {"card", cause});
  };
  refused(R"({"version": 2})", "newer");
  refused(R"({"version": 1, "options": {"out": ["/"]}})", "'out'");
  refused(R"({"version": 1, "options": {"resize": ["big"]}})", "'big'");
  refused(std::string(1000, '['), "nested");
  refused("{", "parse");
}

}  // namespace
}  // namespace ortrain
