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
  int64_t frames = 1;  // The pages are so many volumes, one after another in time.
  bool is_colour = false;
  bool is_labels = false;  // Values may not be averaged.
  std::optional<float> no_data;

  int64_t pixel_bytes() const { return shape[3] * type.bytes; }
  bool lies_on_a_map() const { return placement && !placement->geo_tags.empty(); }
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

// These formats hold a pyramid, and so are written when the picture is whole. The first level is the picture itself,
// and each further one has half the rows and columns, rounded up.
struct Level {
  Shape shape;
  Fetch fetch;
};
void write_cloud_optimised_tiff(AtomicFile& file, const Picture& picture, const std::vector<Level>& levels);
void write_ome_tiff(AtomicFile& file, const Picture& picture, const std::vector<Level>& levels);
// It replaces an earlier result, and nothing else.
void write_ome_zarr(const std::filesystem::path& path, const Picture& picture, const std::vector<Level>& levels);
void require_room_for_store(const std::filesystem::path& path);

// OME's description of a TIFF with so many of the picture's channels in each page.
std::string ome_xml(const Picture& picture, int64_t samples);

// Of packed pixels, the channels in `wanted`.
std::vector<uint8_t> some_channels(std::span<const uint8_t> pixels, const Picture& picture, Range wanted);

// A small picture as the content of a PNG file.
std::string png_bytes(const std::vector<Colour>& pixels, int64_t width);

// The header of a .npy file of float32.
std::string npy_header(const Shape& shape);

void for_each_row(const Region& band, const Fetch& fetch, const std::function<void(std::span<uint8_t>)>& visit);

}  // namespace ortrain::data
