#include <gif_lib.h>

#include <algorithm>

#include "data/formats/readers.h"

namespace ortrain::data {
namespace {

constexpr double kBestLzwRatio = 4096;

[[noreturn]] void fail_with(const std::filesystem::path& path, int error) {
  const char* cause = GifErrorString(error);
  fail_damaged(path, cause != nullptr ? cause : "it holds no picture");
}

}  // namespace

// Of an animation, the first frame.
Image read_gif(const std::filesystem::path& path, const ReadOptions& options) {
  int error = 0;
  const std::unique_ptr<GifFileType, void (*)(GifFileType*)> gif(
      DGifOpenFileName(path.c_str(), &error), [](GifFileType* file) { DGifCloseFile(file, nullptr); });
  if (!gif) fail_with(path, error);
  const Shape shape = {gif->SHeight, gif->SWidth, 1};
  Pixels::require_plausible(path, shape, 8, kBestLzwRatio);
  if (options.header_only) return {.stored = constant(shape, 0)};
  if (DGifSlurp(gif.get()) != GIF_OK || gif->ImageCount < 1) fail_with(path, gif->Error);

  const SavedImage& frame = gif->SavedImages[0];
  const GifImageDesc& place = frame.ImageDesc;
  const Region covered = {{place.Top, place.Top + place.Height}, {place.Left, place.Left + place.Width}};
  const Region screen = whole({shape[0], shape[1]});
  Pixels pixels(shape, {});
  std::fill_n(pixels.row(0), pixels.bytes(), gif->SBackGroundColor);
  copy_box(intersect(covered, screen), frame.RasterBits, covered, pixels.row(0), screen, 1);

  Image image{.stored = pixels.raster(), .full_scale = 255, .held_bytes = pixels.bytes()};
  if (const ColorMapObject* map = place.ColorMap != nullptr ? place.ColorMap : gif->SColorMap) {
    for (const GifColorType& entry : std::span(map->Colors, map->ColorCount)) {
      image.palette.push_back({entry.Red, entry.Green, entry.Blue});
    }
  }
  return image;
}

}  // namespace ortrain::data
