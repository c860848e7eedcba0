// An open libtiff handle whose failures become our errors.
#pragma once

#include <tiffio.h>

#include <filesystem>

#include "data/formats/bytes.h"

namespace ortrain::data {

class TiffFile {
 public:
  TiffFile(const std::filesystem::path& path, const char* mode);
  // For reading, at the directory with that offset, or with 0 at the first.
  TiffFile(const InputFile& file, uint64_t directory);
  TiffFile(const TiffFile&) = delete;
  TiffFile& operator=(const TiffFile&) = delete;

  // A handle may be kept while its file is closed. It must be shown the file again before it reads.
  void read_from(const InputFile& file) { view_.file = &file; }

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

  // The bytes of a tag that libtiff need not know, and how many values they are.
  std::pair<std::string_view, uint32_t> other_field(uint32_t tag, TIFFDataType type) const;
  void set_other_field(uint32_t tag, TIFFDataType type, const std::string& bytes) const;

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
