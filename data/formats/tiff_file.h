// An open libtiff handle whose failures become our errors.
#pragma once

#include <tiffio.h>

#include <filesystem>

#include "data/formats/bytes.h"
#include "data/raster/image.h"

namespace ortrain::data {

class TiffFile {
 public:
  TiffFile(const std::filesystem::path& path, const char* mode);
  // For reading, at the directory with that offset, or with 0 at the first. The file must outlive the handle.
  TiffFile(const InputFile& file, uint64_t directory);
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
  std::vector<WorldPlace::GeoTag> geo_tags() const;
  void set_geo_tags(const std::vector<WorldPlace::GeoTag>& tags) const;

 private:
  // The file as libtiff sees it.
  struct View {
    const InputFile* file = nullptr;
    std::string header;  // Stands in for the file's own.
    uint64_t position = 0;

    static tmsize_t read(thandle_t handle, void* bytes, tmsize_t count);
    static toff_t seek(thandle_t handle, toff_t offset, int whence);
    static toff_t size(thandle_t handle) { return static_cast<View*>(handle)->file->size(); }
  };

  View view_;
  std::string problem_;
  std::unique_ptr<TIFF, void (*)(TIFF*)> handle_{nullptr, TIFFClose};
};

}  // namespace ortrain::data
