// An open libtiff handle whose failures become our errors.
#pragma once

#include <tiffio.h>

#include <filesystem>

#include "data/image.h"

namespace ortrain::data {

class TiffFile {
 public:
  TiffFile(const std::filesystem::path& path, const char* mode);
  TiffFile(const TiffFile&) = delete;
  TiffFile& operator=(const TiffFile&) = delete;

  // Null if it could not be opened.
  TIFF* get() const { return handle_.get(); }
  // What libtiff has complained of since forget_problem(); empty if nothing.
  const std::string& problem() const { return problem_; }
  void forget_problem() { problem_.clear(); }

  template <typename Number>
  Number field(uint32_t tag, Number otherwise) const {
    TIFFGetField(get(), tag, &otherwise);
    return otherwise;
  }

  // Of the current directory: the tags of GeoTIFF, which libtiff does not know by itself.
  std::vector<Placement::GeoTag> geo_tags() const;
  void set_geo_tags(const std::vector<Placement::GeoTag>& tags) const;

 private:
  std::string problem_;
  std::unique_ptr<TIFF, void (*)(TIFF*)> handle_{nullptr, TIFFClose};
};

}  // namespace ortrain::data
