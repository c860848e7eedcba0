// Collects the regions of a picture in any order, and hands its rows to an encoder in order.
#pragma once

#include <mutex>

#include "data/formats/encoders.h"

namespace ortrain::data {

// Rows wait in memory if the picture is small, else in a nameless file beside the result, which gives each band's space
// back as soon as it is encoded.
class Canvas {
 public:
  // The extension of `path` chooses the format.
  Canvas(const std::filesystem::path& path, Picture picture);
  ~Canvas();
  Canvas(const Canvas&) = delete;
  Canvas& operator=(const Canvas&) = delete;

  // A region of Picture::shape with all channels, in the picture's number type. Safe from any thread.
  void put(const Region& region, const uint8_t* bytes);
  void finish();

 private:
  Region band(int64_t index) const;
  void encode_whole_bands();
  std::vector<uint8_t> fetch(const Region& region) const;
  void require_io(bool done) const;

  Picture picture_;
  AtomicFile file_;
  std::unique_ptr<Encoder> encoder_;
  std::mutex mutex_;
  std::vector<uint8_t> memory_;
  int spool_ = -1;
  int64_t bands_a_page_;
  std::vector<int64_t> missing_;  // Elements, for each band.
  int64_t next_band_ = 0;
};

enum class ImageFormat { none, png, jpeg, tiff, nifti, nifti_gz };
ImageFormat format_named_by(const std::filesystem::path& path);

}  // namespace ortrain::data
