#include <gtest/gtest.h>

#include <sstream>

#include "tests/support/support.h"
#include "training/report/event_file.h"
#include "training/report/page.h"

namespace ortrain {
namespace {

bool holds(const std::string& text, std::string_view part) { return text.find(part) != std::string::npos; }

std::vector<EpochRecord> two_epochs() {
  const Scores scores{.samples = 8, .loss = 0.5, .classes = {{.iou = 0.25}, {.iou = 0.75}}, .overall = ClassScores{}};
  return {{1, 2, 0.01, 4, scores}, {2, 4, 0.01, 2, scores, Scores{.loss = 0.125}, true}};
}

TEST(Report, TheTableHasAColumnForEveryMeasureOfAnyEpoch) {
  std::istringstream table(metrics_csv(two_epochs(), {"sky", "=a,\"b\""}));
  std::string header, first, second;
  table >> header >> first >> second;
  EXPECT_TRUE(header.starts_with("epoch,step,learning_rate,seconds,images_per_second,train_loss,")) << header;
  EXPECT_TRUE(holds(header, R"(,"train_iou/=a,""b""",)") && header.ends_with(",val_loss")) << header;
  EXPECT_TRUE(first.starts_with("1,2,0.01,4,2,0.5,") && first.ends_with(",")) << first;
  EXPECT_TRUE(second.ends_with(",0.125")) << second;
}

TEST(Report, ThePageStandsAloneAndKeepsNamesAsText) {
  RunView view{.title = "<script>", .run = {.class_names = {"<i>", "b"}, .history = two_epochs()}};
  view.previews = {{.name = "<script>.png", .panels = {{"Image", "abcd"}}}};
  const std::string page = report_page(view);
  EXPECT_FALSE(holds(page, "<script") || holds(page, "<i>") || holds(page, "http:") || holds(page, "nan"));
  EXPECT_TRUE(holds(page, "base64,YWJjZA==") && holds(page, "IoU by class") && holds(page, "refresh"));
  view.ended = true;
  EXPECT_FALSE(holds(report_page(view), "refresh"));
}

TEST(Report, ALongCurveStaysSmall) {
  Curve curve;
  for (int step = 0; step < 100000; ++step) curve.points.push_back({1.0 * step, 1.0 / step});
  const std::string chart = line_chart("Loss", "step", {curve});
  EXPECT_LT(chart.size(), 10000);
  EXPECT_FALSE(holds(chart, "inf") || holds(chart, "nan"));
}

TEST(Report, EventsAreChecksummedRecords) {
  constexpr uint32_t kCheckValue = 0xe3069283;  // The CRC-32C of these nine digits.
  EXPECT_EQ(masked_crc32c("123456789"), (kCheckValue >> 15 | kCheckValue << 17) + 0xa282ead8);
  const testing::ScratchFolder folder;
  EventFile(folder.path(), 1).add_scalars(300, {{"loss", 2}});
  std::ifstream file(std::filesystem::directory_iterator(folder.path())->path(), std::ios::binary);
  std::string event;
  for (uint64_t length = 0; file.read(reinterpret_cast<char*>(&length), 8).ignore(4);) {
    uint32_t sum = 0;
    event.resize(length);
    file.read(event.data(), std::ssize(event)).read(reinterpret_cast<char*>(&sum), 4);
    EXPECT_EQ(sum, masked_crc32c(event));
  }
  EXPECT_EQ(event.substr(9), std::string("\x10\xac\x02\x2a\x0d\x0a\x0b\x0a\x04loss\x15\0\0\0\x40", 18));
}

}  // namespace
}  // namespace ortrain
