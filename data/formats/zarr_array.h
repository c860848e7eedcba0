// One array of a Zarr store, of version 2 or 3: where its chunks lie, and their decoding.
#pragma once

#include "data/formats/cache.h"

namespace ortrain::data {

struct ZarrArray {
  enum class Codec { blosc, zstd, deflate, checksum };

  std::filesystem::path store;  // Canonical. Nothing outside it is read.
  std::filesystem::path folder;
  Shape shape;
  Shape chunk_shape;
  Shape shard_shape;  // Empty if each chunk is a file.
  bool index_at_end = true;
  bool index_has_checksum = false;
  std::vector<int> order;     // Axis i of a stored chunk is axis order[i] of the array.
  std::vector<Codec> codecs;  // In the order in which they were applied.
  NumberType type;
  float fill_value = 0;
  std::string key_prefix;
  char separator = '.';

  // Refuses sizes that do not fit each other or the limits.
  void validate() const;
  int64_t chunk_bytes() const { return element_count(chunk_shape) * type.coding().bytes(); }
  int64_t chunks() const;
};

// The file or folder `name` within `folder`. It need not exist, but may not lead out of the store.
std::filesystem::path path_within(const std::filesystem::path& store, const std::filesystem::path& folder,
                                  const std::filesystem::path& name);

Raster pixels_of(const std::shared_ptr<const ZarrArray>& array, const std::shared_ptr<Opening>& opening);

}  // namespace ortrain::data
