// What the pages of a TIFF mean, as its first description says: OME's, ImageJ's or tifffile's.
#pragma once

#include "data/formats/readers.h"

namespace ortrain::data {

inline constexpr int64_t kMostTiffPages = 1 << 22;

struct Series {
  int64_t times = 1;
  int64_t slices = 1;
  int64_t channels = 1;        // That have pages of their own.
  std::vector<int64_t> pages;  // The page of each time, slice and channel, the last varying fastest.
  // An array of [Y, X, C] was saved as a page of X by C for each row, and those are the slices here.
  bool is_sideways = false;
  WorldPlace place;
};

// What is known without the description.
struct TiffFacts {
  std::filesystem::path path;
  std::string description;
  int64_t pages = 0;
  Shape page_shape;        // [depth, H, W, samples], with alpha.
  Triple pixels_a_unit{};  // The tags of resolution.
};

enum class Dialect { plain, ome, imagej, tifffile };
Dialect dialect_of(std::string_view description);

// For OME the pages are all of the file's directories, and otherwise those of full resolution. Never empty.
std::vector<Series> series_of(const TiffFacts& facts, const ReadOptions& options);
// How many pages the description claims to follow a single directory.
double claimed_pages(const TiffFacts& facts);

std::vector<Series> ome_series(const TiffFacts& facts);
// From sizes in the order of the pages, the slowest first, each of them along kTime, kDepth or kChannels.
Series series_along(const std::vector<std::pair<Axis, int64_t>>& axes);

}  // namespace ortrain::data
