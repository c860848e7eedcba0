// The checksums of a TIFF's deflated tiles and strips. libtiff stops when it has enough pixels, so it misses any damage
// that makes a stream longer.
#pragma once

#include <mutex>
#include <set>

#include "data/formats/tiff_file.h"

namespace ortrain::data {

// Of one file, and safe from any thread.
class TiffSums {
 public:
  // Whether tile or strip `index` of the open directory is whole, or has no sum. `decoded` is what libtiff made of it.
  bool hold(const TiffFile& tiff, const InputFile& file, uint32_t index, const Block& decoded);

 private:
  std::mutex mutex_;
  std::set<uint64_t> sound_;  // The offsets of those that had to be inflated again, which is done once.
};

}  // namespace ortrain::data
