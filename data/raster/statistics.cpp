#include "data/raster/statistics.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace ortrain::data {
namespace {

constexpr int64_t kPiece = 1 << 16;
constexpr int64_t kMostSurveyed = int64_t{1} << 26;

using Visit = std::function<void(std::span<const float> values)>;

void read_pieces(const Raster& image, const Region& region, const Visit& visit) {
  std::vector<float> values;
  for_each_piece(region, kPiece, [&](const Region& piece) {
    values.resize(element_count(piece));
    image.read(piece, values.data());
    visit(values);
  });
}

// Goes through every `stride`th of the boxes that tile the image. Boxes suit files in tiles, as long rows do not.
void read_boxes(const Raster& image, int64_t stride, const Visit& visit) {
  constexpr int64_t kSide = 4096;
  const Region all = whole(image.shape());
  if (all.size() < 3) return read_pieces(image, all, visit);
  const size_t rows = all.size() - 3;
  const int64_t height = stride == 1 ? kSide : kSide / 8;
  const int64_t down = ceil_div(all[rows].end, height);
  const int64_t across = ceil_div(all[rows + 1].end, height);
  const int64_t planes = rows == 0 ? 1 : all[0].end;
  for (int64_t index = 0; index < planes * down * across; ++index) {
    const int64_t plane = index / across / down;
    const int64_t y = index / across % down;
    const int64_t x = index % across;
    // Each row of boxes starts elsewhere, so that no column is always left out.
    if ((plane + 3 * y + x) % stride != 0) continue;
    Region box = all;
    if (rows > 0) box[0] = {plane, plane + 1};
    box[rows] = {y * height, (y + 1) * height};
    box[rows + 1] = {x * height, (x + 1) * height};
    read_pieces(image, intersect(box, all), visit);
  }
}

// Sums stand side by side, several for each channel, so that the loop over them is one of vectors.
void add_values(std::span<const float> values, std::vector<Moments>& channels) {
  const size_t width = channels.size() * std::max<size_t>(1, 256 / channels.size());
  std::vector<float> state(6 * width);
  float* const pivots = state.data();
  float* const lows = pivots + width;
  float* const highs = lows + width;
  float* const counts = highs + width;
  float* const sums = counts + width;
  float* const squares = sums + width;
  for (size_t i = 0; i < width; ++i) {
    // Distances from a value near the mean keep their precision in a float.
    size_t at = i;
    while (at < values.size() && std::isnan(values[at])) at += width;
    pivots[i] = lows[i] = highs[i] = at < values.size() ? values[at] : 0;
  }
  for (size_t start = 0; start < values.size(); start += width) {
    const float* row = values.data() + start;
    const size_t count = std::min(width, values.size() - start);
#pragma GCC ivdep
    for (size_t i = 0; i < count; ++i) {
      const bool known = !std::isnan(row[i]);
      const float pivot = pivots[i];
      const float value = known ? row[i] : pivot;
      lows[i] = std::min(value, float{lows[i]});
      highs[i] = std::max(value, float{highs[i]});
      counts[i] += known ? 1 : 0;
      sums[i] += value - pivot;
      squares[i] += (value - pivot) * (value - pivot);
    }
  }
  for (size_t i = 0; i < width; ++i) {
    if (counts[i] == 0) continue;
    const double sum = sums[i];
    channels[i % channels.size()].add({lows[i], highs[i], counts[i], sum + double{counts[i]} * pivots[i],
                                       std::max(0.0, squares[i] - sum * sum / counts[i])});
  }
}

std::vector<Moments> moments_of(const Raster& image, int64_t stride) {
  std::vector<Moments> channels(image.channels());
  read_boxes(image, stride, [&](std::span<const float> values) { add_values(values, channels); });
  return channels;
}

// A float as an integer of the same order.
uint32_t key_of(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return bits >> 31 == 1 ? ~bits : bits | 1U << 31;
}
float value_of(uint32_t key) { return std::bit_cast<float>(key >> 31 == 1 ? key & ~(1U << 31) : ~key); }

// The search for the value of one rank. Each pass settles more bits of its key.
struct Search {
  int64_t rank = 0;  // Among the values that begin with `key`.
  uint32_t key = 0;
  std::vector<int64_t> counts;

  void settle(int shift) {
    uint32_t digit = 0;
    for (; digit + 1 < counts.size() && rank >= counts[digit]; ++digit) rank -= counts[digit];
    key |= digit << shift;
  }
};

}  // namespace

double Moments::deviation() const { return count == 0 ? 0 : std::sqrt(squares / count); }

void Moments::add(const Moments& other) {
  if (other.count == 0) return;
  const double gap = other.mean() - mean();
  *this = {std::min(low, other.low), std::max(high, other.high), count + other.count, sum + other.sum,
           squares + other.squares + gap * gap * count * other.count / (count + other.count)};
}

Moments Moments::rescaled(double offset, double scale) const {
  return {static_cast<float>((low - offset) / scale), static_cast<float>((high - offset) / scale), count,
          (sum - count * offset) / scale, squares / (scale * scale)};
}

std::vector<Moments> moments_of(const Raster& image) { return moments_of(image, 1); }

std::vector<Moments> survey_values(const Raster& image) {
  return moments_of(image, ceil_div(element_count(image.shape()), kMostSurveyed));
}

Moments all_of(const std::vector<Moments>& channels) {
  Moments all;
  for (const Moments& channel : channels) all.add(channel);
  return all;
}

std::vector<std::vector<float>> percentiles_of(const Raster& image, const std::vector<float>& percents) {
  constexpr int kDigitBits = 11;
  const size_t channels = image.channels();
  // A percentile lies between two ranks.
  std::vector<std::vector<Search>> searches(channels, std::vector<Search>(2 * percents.size()));
  std::vector<std::vector<float>> results(channels, std::vector<float>(percents.size()));
  std::vector<std::vector<float>> shares = results;
  for (const int shift : {2 * kDigitBits, kDigitBits, 0}) {
    const bool is_first = shift == 2 * kDigitBits;
    const uint32_t settled = is_first ? 0 : ~0U << (shift + kDigitBits);
    std::vector<int64_t> totals(channels);
    for (auto& of_channel : searches) {
      for (Search& search : of_channel) search.counts.assign(1 << kDigitBits, 0);
    }
    read_boxes(image, 1, [&](std::span<const float> values) {
      for (size_t c = 0; c < channels; ++c) {
        for (size_t i = c; i < values.size(); i += channels) {
          if (std::isnan(values[i])) continue;
          ++totals[c];
          const uint32_t key = key_of(values[i]);
          for (Search& search : searches[c]) {
            if ((key & settled) == search.key) ++search.counts[(key & ~settled) >> shift];
          }
        }
      }
    });
    for (size_t c = 0; c < channels; ++c) {
      for (size_t p = 0; totals[c] > 0 && p < percents.size(); ++p) {
        Search& below = searches[c][2 * p];
        Search& above = searches[c][2 * p + 1];
        if (is_first) {
          const double place = percents[p] / 100.0 * static_cast<double>(totals[c] - 1);
          below.rank = static_cast<int64_t>(place);
          above.rank = std::min(below.rank + 1, totals[c] - 1);
          shares[c][p] = static_cast<float>(place - static_cast<double>(below.rank));
        }
        below.settle(shift);
        above.settle(shift);
        results[c][p] = std::lerp(value_of(below.key), value_of(above.key), shares[c][p]);
      }
    }
  }
  return results;
}

}  // namespace ortrain::data
