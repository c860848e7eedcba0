// A made-up data set of cells under a microscope, for the demo and for tests.
#pragma once

#include <cstdint>
#include <filesystem>

namespace ortrain::data {

// Writes `count` grey pictures of `side` x `side` to folder/images, and masks of their cells to folder/masks. Uneven
// light, noise and bright debris keep a plain threshold from solving it.
void write_synthetic_cells(const std::filesystem::path& folder, int count, int side, uint64_t seed);

}  // namespace ortrain::data
