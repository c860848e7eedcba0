// A folder of images and one of masks.
#pragma once

#include <algorithm>

#include "data/cases/dataset.h"
#include "tests/data/pictures.h"

namespace ortrain::data {

class Datasets : public ::testing::Test {
 protected:
  void add(const std::string& name, const Floats& mask, int64_t channels = 1) const {
    save_row(folder_ / "images" / (stem_of(name) + ".png"), Floats(mask.size() / channels, 51));
    save_row(folder_ / "masks" / name, mask, channels);
  }

  Dataset open(int64_t channels, DatasetOptions options = {}) const {
    options.target.channels = channels;
    return {folder_ / "images", folder_ / "masks", options};
  }

  static bool warns(const Dataset& set, std::string_view words) {
    return std::ranges::any_of(set.warnings(),
                               [&](const std::string& line) { return line.find(words) != std::string::npos; });
  }

  ScratchFolder folder_;
};

}  // namespace ortrain::data
