#include "data/output/synthetic.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "data/output/writer.h"
#include "data/raster/vectors.h"
#include "runtime/error.h"
#include "runtime/random.h"

namespace ortrain::data {
namespace {

constexpr float kTurn = 2 * std::numbers::pi_v<float>;

class Draws {
 public:
  explicit Draws(uint64_t key) : key_(key) {}
  float between(float low, float high) { return low + (high - low) * uniform(key_, counter_++); }

 private:
  uint64_t key_;
  uint64_t counter_ = 0;
};

// An ellipse with a wavy outline.
struct Blob {
  float y, x, radius, stretch, angle, phase, brightness;

  // 0 at the centre and 1 on the outline.
  float reach(float row, float column) const {
    const float along = ((row - y) * std::cos(angle) + (column - x) * std::sin(angle)) / stretch;
    const float across = ((column - x) * std::cos(angle) - (row - y) * std::sin(angle)) * stretch;
    return std::hypot(along, across) / (radius * (1 + 0.09F * std::sin(3 * std::atan2(along, across) + phase)));
  }
};

Blob draw_blob(Draws& draws, int side, float least_radius, float most_radius) {
  return {draws.between(0, side),    draws.between(0, side),  draws.between(least_radius, most_radius),
          draws.between(1, 1.25F),   draws.between(0, kTurn), draws.between(0, kTurn),
          draws.between(0.1F, 0.24F)};
}

std::vector<Blob> scatter_cells(Draws& draws, int side) {
  std::vector<Blob> cells;
  for (int attempt = 0; attempt < side * side / 400; ++attempt) {
    const Blob cell = draw_blob(draws, side, 6, 13);
    const auto touches = [&](const Blob& other) {
      return std::hypot(cell.y - other.y, cell.x - other.x) < 1.25F * (cell.radius + other.radius);
    };
    if (std::ranges::none_of(cells, touches)) cells.push_back(cell);
  }
  return cells;
}

void for_each_pixel_near(const Blob& blob, int side, const std::function<void(int64_t index, float reach)>& visit) {
  const auto around = [&](float centre) {
    return intersect(Range{std::lround(centre - 2 * blob.radius), std::lround(centre + 2 * blob.radius) + 1},
                     Range{0, side});
  };
  for (int64_t y = around(blob.y).begin; y < around(blob.y).end; ++y) {
    for (int64_t x = around(blob.x).begin; x < around(blob.x).end; ++x) visit(y * side + x, blob.reach(y, x));
  }
}

float bump(float distance, float width) { return std::exp(-distance * distance / (width * width)); }

std::pair<Tensor, Tensor> draw_picture(int side, uint64_t key) {
  Draws draws(key);
  Tensor image({side, side, 1});
  Tensor mask({side, side, 1});
  const std::span<float> light = image.floats();
  const float level = draws.between(0.25F, 0.45F);
  const float down = draws.between(-0.3F, 0.3F);
  const float right = draws.between(-0.3F, 0.3F);
  draw_gaussians(mix(key), 0, image.size(), light.data());
  for (int y = 0; y < side; ++y) {
    for (int x = 0; x < side; ++x) {
      light[y * side + x] =
          level + (down * (y - side / 2.F) + right * (x - side / 2.F)) / side + 0.05F * light[y * side + x];
    }
  }
  for (const Blob& cell : scatter_cells(draws, side)) {
    for_each_pixel_near(cell, side, [&](int64_t index, float reach) {
      const float body = std::clamp((1 - reach) * 8 + 0.5F, 0.F, 1.F);
      light[index] += cell.brightness * (body - 1.3F * bump(reach, 0.3F) + 0.4F * bump(reach - 0.88F, 0.12F));
      if (reach < 1) mask.floats()[index] = 1;
    });
  }
  for (int speck = 0; speck < side * side / 900; ++speck) {
    const Blob debris = draw_blob(draws, side, 1, 3);
    for_each_pixel_near(debris, side,
                        [&](int64_t index, float reach) { light[index] += 2 * debris.brightness * bump(reach, 1); });
  }
  return {std::move(image), std::move(mask)};
}

void save(const std::filesystem::path& folder, const std::string& name, Tensor picture) {
  std::error_code reported_on_writing;
  std::filesystem::create_directories(folder, reported_on_writing);
  const Raster raster(std::move(picture));
  write_all(raster, *create_image(folder / name, raster.shape(), {.rendering = Rendering::values, .may_clamp = true}));
}

}  // namespace

void write_synthetic_cells(const std::filesystem::path& folder, int count, int side, uint64_t seed) {
  if (count < 1 || side < 32 || side > 16384)
    fail("a synthetic set needs at least one picture, of 32 to 16384 pixels a side.");
  for (int index = 0; index < count; ++index) {
    auto [image, mask] = draw_picture(side, subkey(seed, index));
    const std::string name = text("cells_{:03}.png", index);
    save(folder / "images", name, std::move(image));
    save(folder / "masks", name, std::move(mask));
  }
}

}  // namespace ortrain::data
