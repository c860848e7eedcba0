#include "data/formats/encoders.h"

#include <algorithm>

namespace ortrain::data {

void for_each_row(const Region& band, const Fetch& fetch, const std::function<void(std::span<uint8_t>)>& visit) {
  for (int64_t y = band[1].begin; y < band[1].end; ++y) {
    std::vector<uint8_t> row = fetch({band[0], {y, y + 1}, band[2], band[3]});
    visit(row);
  }
}

std::vector<uint8_t> some_channels(std::span<const uint8_t> pixels, const Picture& picture, Range wanted) {
  if (wanted.size() == picture.shape[3]) return {pixels.begin(), pixels.end()};
  const int64_t bytes = wanted.size() * picture.type.bytes;
  const int64_t count = std::ssize(pixels) / picture.pixel_bytes();
  std::vector<uint8_t> result(count * bytes);
  for (int64_t i = 0; i < count; ++i)
    std::copy_n(&pixels[i * picture.pixel_bytes() + wanted.begin * picture.type.bytes], bytes, &result[i * bytes]);
  return result;
}

}  // namespace ortrain::data
