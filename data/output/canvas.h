// Collects the regions of a picture in any order, and writes its file.
#pragma once

#include <mutex>

#include "data/output/spool.h"

namespace ortrain::data {

enum class ImageFormat { none, png, jpeg, tiff, ome_tiff, zarr, nifti, nifti_gz };
ImageFormat format_named_by(const std::filesystem::path& path);

// Each band of rows is encoded as soon as it and all before it are whole. A format with a pyramid waits for them all.
class Canvas {
 public:
  // The extension of `path` chooses the format.
  Canvas(const std::filesystem::path& path, Picture picture);

  // A region of Picture::shape with all channels, in the picture's number type. Safe from any thread.
  void put(const Region& region, const uint8_t* bytes);
  void finish();

 private:
  Region band(int64_t index) const;
  void encode_whole_bands();
  void write_pyramid();

  std::filesystem::path path_;
  ImageFormat format_;
  Picture picture_;
  std::optional<AtomicFile> file_;    // A Zarr store is a folder.
  std::unique_ptr<Encoder> encoder_;  // Null for a pyramid.
  Spool spool_;
  std::mutex mutex_;
  int64_t bands_a_page_;
  std::vector<int64_t> missing_;  // Elements, for each band.
  int64_t next_band_ = 0;
};

}  // namespace ortrain::data
