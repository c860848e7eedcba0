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

// Reads as far as the first frame's pixels.
class GifReader {
 public:
  explicit GifReader(const std::filesystem::path& path) : path_(path) {
    int error = 0;
    gif_.reset(DGifOpenFileName(path.c_str(), &error));
    if (!gif_) fail_with(path, error);
    require_plausible(path, shape(), 8, kBestLzwRatio);
    for (GifRecordType record = next_record(); record != IMAGE_DESC_RECORD_TYPE; record = next_record()) {
      int code = 0;
      GifByteType* extension = nullptr;
      require(record == EXTENSION_RECORD_TYPE ? DGifGetExtension(gif_.get(), &code, &extension) : GIF_ERROR);
      while (extension != nullptr) require(DGifGetExtensionNext(gif_.get(), &extension));
    }
    require(DGifGetImageDesc(gif_.get()));
  }

  Shape shape() const { return {gif_->SHeight, gif_->SWidth, 1}; }

  std::vector<Colour> palette() const {
    std::vector<Colour> colours;
    if (const ColorMapObject* map = gif_->Image.ColorMap != nullptr ? gif_->Image.ColorMap : gif_->SColorMap) {
      for (const GifColorType& entry : std::span(map->Colors, map->ColorCount))
        colours.push_back({entry.Red, entry.Green, entry.Blue});
    }
    return colours;
  }

  Block decode(const Shape& screen) {
    Block pixels(element_count(screen));
    std::fill_n(pixels.data(), pixels.size(), gif_->SBackGroundColor);
    const GifImageDesc& frame = gif_->Image;
    std::vector<GifPixelType> line(frame.Width);
    using Passes = std::vector<std::pair<int, int>>;
    for (const auto& [first, step] : frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
      for (int y = frame.Top + first; y < frame.Top + frame.Height; y += step) {
        require(DGifGetLine(gif_.get(), line.data(), frame.Width));
        const Region row = {{y, y + 1}, {frame.Left, frame.Left + frame.Width}, {0, 1}};
        copy_box(intersect(row, whole(screen)), line.data(), row, pixels.data(), whole(screen), 1);
      }
    }
    return pixels;
  }

 private:
  void require(int status) const {
    if (status != GIF_OK) fail_with(path_, gif_->Error);
  }

  GifRecordType next_record() const {
    GifRecordType record = UNDEFINED_RECORD_TYPE;
    require(DGifGetRecordType(gif_.get(), &record));
    return record;
  }

  std::filesystem::path path_;
  std::unique_ptr<GifFileType, void (*)(GifFileType*)> gif_{nullptr,
                                                            [](GifFileType* file) { DGifCloseFile(file, nullptr); }};
};

}  // namespace

// Of an animation, the first frame.
std::vector<Stack> read_gif(const std::filesystem::path& path, const ReadOptions& options) {
  const GifReader header(path);
  const auto decode = [path, shape = header.shape()] { return GifReader(path).decode(shape); };
  return {stack_of({.full_scale = 255, .palette = header.palette()}, {header.shape(), {Coding::Type::u8}, decode},
                   options)};
}

}  // namespace ortrain::data
