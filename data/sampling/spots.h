// Where the labelled pixels of a sample are, so that crops can be steered to them.
#pragma once

#include "data/cases/dataset.h"
#include "data/sampling/dice.h"

namespace ortrain::data {

class Spots {
 public:
  // Reads the sample's target once, and keeps a map of it that is as coarse as the crop, and up to `most` pixels a
  // class.
  Spots(const Dataset& dataset, int64_t index, const Shape& crop, size_t most);

  bool has_labels() const;
  // The crop, centred on a pixel of a class other than the background. Each that the sample has is as likely.
  std::optional<Region> on_foreground(const Region& crop, const Shape& extent, Dice dice) const;
  // The crop if it is sure to hold a pixel that counts, and otherwise another that is.
  Region on_labels(Region crop, const Shape& extent, Dice dice) const;

 private:
  // Evenly many of a class's pixels, by their number in row-major order.
  struct Pixels {
    std::vector<int64_t> kept;
    int64_t count = 0;
    int64_t next = 0;
    int64_t stride = 1;

    void add(int64_t first, int64_t pixels, size_t most);
  };

  void mark_cells(int64_t first, int64_t pixels);
  bool holds_marked_cell(const Region& crop) const;
  Shape place_of(int64_t pixel) const;

  Shape extent_;
  Shape cell_;  // Half the crop's shortest way, so that any crop holds a whole cell.
  Shape cells_;
  std::vector<bool> marked_;     // The cells with a pixel that counts.
  std::vector<Pixels> classes_;  // The background first.
};

}  // namespace ortrain::data
