// The reader of each file format.
#pragma once

#include "data/formats/bytes.h"
#include "data/raster/image.h"

namespace ortrain::data {

enum class Format { unknown, png, jpeg, bmp, gif, tiff, npy, nifti };

// By content, whatever the name.
Format format_of(const std::filesystem::path& path);

struct ReadOptions {
  bool header_only = false;  // Only the shape of Image::stored is wanted.
  int64_t channels = 0;      // The model's. Alpha is kept if there are this many with it.
};

// These give [H, W, C], decoded whole.
Image read_png(const std::filesystem::path& path, const ReadOptions& options);
Image read_jpeg(const std::filesystem::path& path, const ReadOptions& options);
Image read_bmp(const std::filesystem::path& path, const ReadOptions& options);
Image read_gif(const std::filesystem::path& path, const ReadOptions& options);

// The array as it is.
Image read_npy(const std::filesystem::path& path);
// [Z, Y, X, C]
Image read_nifti(const std::filesystem::path& path, const ReadOptions& options);
bool is_nifti(const std::filesystem::path& path);

// An image of full resolution in a TIFF file.
struct TiffPage {
  std::vector<uint64_t> directories;  // Their offsets. ImageJ stores each channel in one of its own.
  Shape shape;
  // The offsets are of bare pixels instead, which the file's only directory describes.
  bool bare = false;
};
std::vector<TiffPage> tiff_pages(const std::filesystem::path& path, const ReadOptions& options);
// Pages of one shape, as [pages, H, W, C].
Image read_tiff(const std::filesystem::path& path, const std::vector<TiffPage>& pages, const ReadOptions& options);

// The orientation, from 1 to 8, in an EXIF block that starts at its TIFF header; 1 if it has none that can be read.
int exif_orientation(std::string_view exif);
// Undoes an orientation on a raster that ends in [H, W, C].
Raster upright(const Raster& stored, int orientation);

}  // namespace ortrain::data
