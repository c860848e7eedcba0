// The writer of each image format.
#pragma once

#include "data/formats/bytes.h"
#include "data/raster/image.h"
#include "runtime/atomic_file.h"

namespace ortrain::data {

// What goes into a file: [pages, H, W, C] of little-endian uint8, uint16 or float32.
struct Picture {
  Shape shape;
  NumberType type;
  std::vector<Colour> palette;
  std::shared_ptr<const WorldPlace> placement;
};

// Gives the packed bytes of a region of the picture that has all channels.
using Fetch = std::function<std::vector<uint8_t>(const Region& region)>;

// Rows come in bands of this many, apart from the last of a page.
inline constexpr int64_t kBandRows = 256;

class Encoder {
 public:
  virtual ~Encoder() = default;
  // Bands come in order. The encoder fetches them in pieces of the size that it likes.
  virtual void encode(const Region& band, const Fetch& fetch) = 0;
  virtual void finish() = 0;
};

std::unique_ptr<Encoder> png_encoder(AtomicFile& file, const Picture& picture);
std::unique_ptr<Encoder> jpeg_encoder(AtomicFile& file, const Picture& picture);
std::unique_ptr<Encoder> tiff_encoder(AtomicFile& file, const Picture& picture);
std::unique_ptr<Encoder> nifti_encoder(AtomicFile& file, const Picture& picture, bool compressed);

// A small picture as the content of a PNG file.
std::string png_bytes(const std::vector<Colour>& pixels, int64_t width);

// The header of a .npy file of float32.
std::string npy_header(const Shape& shape);

inline void for_each_row(const Region& band, const Fetch& fetch, const std::function<void(std::span<uint8_t>)>& visit) {
  for (int64_t y = band[1].begin; y < band[1].end; ++y) {
    std::vector<uint8_t> row = fetch({band[0], {y, y + 1}, band[2], band[3]});
    visit(row);
  }
}

}  // namespace ortrain::data
