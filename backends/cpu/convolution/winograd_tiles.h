// Winograd's tiles over an operand, and the way between its pixels and a spectrum with a row for each tile.
#pragma once

#include <functional>

#include "backends/cpu/convolution/rows.h"
#include "backends/cpu/convolution/winograd_transforms.h"

namespace ortrain::cpu {

// Tiles cover each plane of a grid, in row-major order. They start at multiples of four in the unsplit tensor, so that
// splitting it changes only the tiles that the cut touches.
class Tiles {
 public:
  // The stage is a worker's buffer for the pixels of a few tiles.
  static constexpr int64_t kStagedTiles = 4;
  static constexpr int64_t kStageFloats = kPatch * (kStagedTiles * kTile + 2) * kPanel;

  explicit Tiles(const Grid& grid);

  int64_t count() const { return count_; }

  // Transforms the tiles, or the patches around them, moved by `shift`.
  void read(Transform kind, const Input& input, const Point& shift, Range tiles, Range channels, float* stage,
            const Spectrum& spectrum) const;
  // `sums_of` gives a sample's statistics, or null.
  void write(const Spectrum& spectrum, Range tiles, Range channels, float* stage, const Result& result,
             const std::function<double*(int64_t)>& sums_of) const;

  // Adds what read() or write() will touch.
  void look_ahead(const Input& input, const Point& shift, int64_t side, Range tiles, Lookahead& lookahead) const;
  void look_ahead(const Result& result, Range tiles, Lookahead& lookahead) const;

 private:
  // Calls visit() for each run of tiles side by side.
  template <typename Visit>
  void for_each_run(Range tiles, const Point& shift, int64_t side, Visit visit) const;

  Point corner_;
  Point counts_;
  int64_t count_;
};

// The rows of Winograd's filters: a panel of channels for one tap along the depth, which is convolved directly.
struct Slice {
  int64_t depth_tap;
  Range channels;
};

// From a tile of the strided side to its patch of the dense side.
inline Point patch_shift(const Window3& window, int64_t depth_tap) {
  return {depth_tap * window[0].dilation - window[0].pad, -window[1].pad, -window[2].pad};
}

std::vector<Slice> slices_of(int64_t depth_taps, int64_t channels);

}  // namespace ortrain::cpu
