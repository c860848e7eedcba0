#include "training/report/event_file.h"

#include <absl/crc/crc32c.h>
#include <unistd.h>

#include <chrono>

#include "runtime/error.h"

namespace ortrain {
namespace {

// The few fields that we write, by their numbers in event.proto and summary.proto.
enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };
enum ValueField { kTag = 1, kSimpleValue = 2, kImage = 4 };
enum ImageField { kHeight = 1, kWidth = 2, kColourSpace = 3, kEncoded = 4 };
constexpr int kSummaryValue = 1;
constexpr int kSessionStatus = 1;
constexpr int kSessionStart = 1;

template <typename Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

// Protocol Buffers' four wire types.
std::string integer_field(int field, uint64_t value) { return varint(field << 3) + varint(value); }
std::string double_field(int field, double value) { return varint(field << 3 | 1) + bytes_of(value); }
std::string bytes_field(int field, const std::string& value) {
  return varint(field << 3 | 2) + varint(value.size()) + value;
}
std::string float_field(int field, float value) { return varint(field << 3 | 5) + bytes_of(value); }

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

}  // namespace

uint32_t masked_crc32c(std::string_view bytes) {
  const auto crc = static_cast<uint32_t>(absl::ComputeCrc32c(bytes));
  return (crc >> 15 | crc << 17) + 0xa282ead8;
}

EventFile::EventFile(const std::filesystem::path& folder, int64_t first_step)
    : path_(folder / text("events.out.tfevents.{:.6f}.ortrain.{}", now(), getpid())) {
  std::error_code reported_by_flush;
  std::filesystem::create_directories(folder, reported_by_flush);
  stream_.open(path_, std::ios::binary);
  add_event(0, bytes_field(kFileVersion, "brain.Event:2"));
  add_event(first_step, bytes_field(kSessionLog, integer_field(kSessionStatus, kSessionStart)));
}

void EventFile::add_scalars(int64_t step, const std::vector<Measure>& measures) {
  std::string summary;
  for (const auto& [name, value] : measures) {
    summary +=
        bytes_field(kSummaryValue, bytes_field(kTag, name) + float_field(kSimpleValue, static_cast<float>(value)));
  }
  add_event(step, bytes_field(kSummary, summary));
}

void EventFile::add_image(int64_t step, const std::string& tag, const std::string& png, int64_t height, int64_t width) {
  const std::string image = integer_field(kHeight, height) + integer_field(kWidth, width) +
                            integer_field(kColourSpace, 3) + bytes_field(kEncoded, png);
  add_event(step,
            bytes_field(kSummary, bytes_field(kSummaryValue, bytes_field(kTag, tag) + bytes_field(kImage, image))));
}

void EventFile::flush() {
  if (!stream_.flush()) fail("cannot write '{}'. The disk may be full.", path_.string());
}

void EventFile::add_event(int64_t step, const std::string& what) {
  const std::string event = double_field(kWallTime, now()) + integer_field(kStep, step) + what;
  const std::string length = bytes_of(uint64_t{event.size()});
  stream_ << length << bytes_of(masked_crc32c(length)) << event << bytes_of(masked_crc32c(event));
}

}  // namespace ortrain
