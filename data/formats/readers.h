// The formats that images are read from, and what a reader makes of a file.
#pragma once

#include "data/formats/cache.h"
#include "data/raster/image.h"

namespace ortrain::data {

// The axes of a stack.
enum Axis { kTime, kDepth, kRows, kColumns, kChannels };

// One series of images in a file, known by its header alone.
struct Stack {
  Image image;  // Without its name and pixels.
  Shape shape;  // Along each Axis; of a tensor, as it is.
  // A new view of all its pixels, which holds what it last decoded for as long as it lives.
  std::function<Raster()> pixels;
  int64_t decoded_bytes = 0;  // What the cache would hold of it.
  int64_t block_bytes = 0;    // The most that one view holds.
};

struct ReadOptions {
  int64_t channels = 0;  // The model's. Alpha is kept, and an unnamed axis is channels, if there are this many.
  bool volumes = false;  // Whether the model takes them.
  std::shared_ptr<Cache> cache;
  bool ignores_metadata = false;  // See Layout.
};

// Of any format, which the content decides and not the name. Never empty.
std::vector<Stack> read_stacks(const std::filesystem::path& path, const ReadOptions& options);
// Whether a file or folder is an image by its name or its content, even one that cannot be read.
bool is_image(const std::filesystem::path& path);
// ".nii.gz", ".ome.tif", ".png": as the name has it.
std::string extension_of(const std::filesystem::path& path);
std::string readable_formats();

using Reader = std::vector<Stack>(const std::filesystem::path& path, const ReadOptions& options);
Reader read_png, read_jpeg, read_jp2, read_bmp, read_gif, read_tiff, read_nifti, read_zarr;
bool is_nifti(const std::filesystem::path& path);
// The array as it is.
Image read_npy(const std::filesystem::path& path);

// A picture of [H, W, C] that is decoded whole.
struct WholePicture {
  Shape shape;
  Coding coding;
  Decode decode;
  // Optional: decodes a part, for when the cache has no room for the whole.
  Raster::StoredReader decode_part;
  int orientation = 1;
};
Stack stack_of(Image image, WholePicture picture, const ReadOptions& options);

// The orientation, from 1 to 8, in an EXIF block that starts at its TIFF header; 1 if it has none that can be read.
int exif_orientation(std::string_view exif);
// Undoes an orientation on a raster that ends in [H, W, C].
Raster upright(const Raster& stored, int orientation);

// The name that WorldPlace::unit has for a unit of length, such as "micrometer" for "µm" or "micron", and its symbol.
std::string unit_named(std::string_view name);
std::string symbol_of(std::string_view unit);
// Zero if the unit is unknown.
double millimetres_in(std::string_view unit);

}  // namespace ortrain::data
