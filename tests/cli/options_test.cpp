#include <gtest/gtest.h>

#include "cli/option_file.h"
#include "runtime/atomic_file.h"
#include "tests/support/support.h"

namespace ortrain {
namespace {

using testing::expect_error;

class OptionFileTest : public ::testing::Test {
 protected:
  OptionFileTest() {
    options.value("masks", "PATH", "", masks).also("targets");
    options.value("lr", "RATE", "", rate);
    options.value("mean", "LIST", "", mean);
    options.flag("freeze-bn", "", frozen);
    options.custom("freeze", "GLOB", "", [](const std::string&) {}).repeatable();
  }

  Arguments read(const std::string& bytes) const {
    write_file(folder / "options.toml", bytes);
    return read_option_file(folder / "options.toml", options);
  }

  testing::ScratchFolder folder;
  Options options;
  std::filesystem::path masks;
  double rate = 0.001;
  std::vector<float> mean;
  bool frozen = false;
};

std::string utf16(std::u16string_view content, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : content) {
    for (const int shift : {big_endian ? 8 : 0, big_endian ? 0 : 8}) bytes += static_cast<char>(unit >> shift);
  }
  return bytes;
}

TEST_F(OptionFileTest, ReadsTheSameHoweverItWasSaved) {
  const Arguments expected = {{"masks", {"C:\\été – 1"}}, {"lr", {"0.01"}}};
  const std::u16string wide = u"targets = 'C:\\été – 1'\r\nlr = 1e-2\r\n";
  for (const std::string& bytes : {std::string("targets = 'C:\\été – 1'\nlr = 1e-2\n"),
                                   std::string("\xef\xbb\xbftargets = 'C:\\été – 1'\r\nlr = 1e-2"),
                                   std::string("targets\t= 'C:\\été – 1' # Old Mac\rlr = 1e-2  \r"),
                                   std::string("targets = 'C:\\\xe9t\xe9 \x96 1'\r\nlr = 1e-2\r\n\x1a"),
                                   utf16(u"\ufeff" + wide, false), utf16(u"\ufeff" + wide, true), utf16(wide, false)}) {
    EXPECT_EQ(read(bytes), expected);
  }
}

TEST_F(OptionFileTest, ArraysAreListsOrRepetitions) {
  options.apply(read("mean = [0.5, 0.25]\nfreeze_bn = true"));
  EXPECT_EQ(mean, (std::vector<float>{0.5, 0.25}));
  EXPECT_TRUE(frozen);
  EXPECT_EQ(read("freeze = ['a,b', 'c']").at("freeze"), (std::vector<std::string>{"a,b", "c"}));
}

TEST_F(OptionFileTest, FaultsNameTheirLine) {
  expect_error([&] { read("lr = 1\nmaks = 'x'"); }, {"line 2", "'maks'", "--masks"});
  expect_error([&] { read("masks = \"C:\\Users\""); }, {"line 1", "single quotes"});
  expect_error([&] { read("masks = 'a'\ntargets = 'b'"); }, {"twice"});
  expect_error([&] { read("lr = " + std::string(100000, '[')); }, {"line 1"});
}

TEST_F(OptionFileTest, WhatIsWrittenReadsBackWithItsDefaults) {
  Arguments given = {{"masks", {"/a \"b\"\\\n"}}, {"freeze", {"007", "x*"}}, {"freeze-bn", {"true"}}};
  const std::string written = format_option_file(options, given, {{"ortrain", "1"}});
  given["lr"] = {"0.001"};
  EXPECT_EQ(read(written), given);
}

TEST(Options, SizesAreHeightFirst) {
  EXPECT_EQ(parse_size("32x48"), (Shape{32, 48}));
  EXPECT_EQ(parse_size("4X5x6"), (Shape{4, 5, 6}));
  for (const char* wrong : {"", "32x", "0x4", "-1x4", "axb", "99999999999999999999x1"}) {
    EXPECT_THROW(parse_size(wrong), UsageError) << wrong;
  }
}

}  // namespace
}  // namespace ortrain
