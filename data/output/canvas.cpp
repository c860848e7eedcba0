#include "data/output/canvas.h"

#include <cmath>
#include <list>

#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

constexpr int64_t kSmallestLevel = 512;  // A pyramid ends when no side is longer.

// Null if the file gets a pyramid.
std::unique_ptr<Encoder> make_encoder(AtomicFile& file, ImageFormat format, const Picture& picture) {
  if (format == ImageFormat::png) return png_encoder(file, picture);
  if (format == ImageFormat::jpeg) return jpeg_encoder(file, picture);
  if (format == ImageFormat::nifti || format == ImageFormat::nifti_gz)
    return nifti_encoder(file, picture, format == ImageFormat::nifti_gz);
  if (format == ImageFormat::ome_tiff || (picture.lies_on_a_map() && picture.shape[0] == 1)) return nullptr;
  return tiff_encoder(file, picture);
}

// Each pixel is the mean of those of its four that have a value, or of labels the first.
template <typename Number>
std::vector<uint8_t> halved(const std::vector<uint8_t>& bytes, const Shape& shape, const Picture& picture) {
  const auto [rows, columns, channels] = std::tuple(shape[1], shape[2], shape[3]);
  std::vector<uint8_t> result(ceil_div(rows, 2) * ceil_div(columns, 2) * channels * sizeof(Number));
  const auto* from = reinterpret_cast<const Number*>(bytes.data());
  auto* to = reinterpret_cast<Number*>(result.data());
  for (int64_t y = 0; y < rows; y += 2) {
    for (int64_t x = 0; x < columns; x += 2) {
      const int64_t down = y + 1 < rows ? columns * channels : 0;
      const int64_t right = x + 1 < columns ? channels : 0;
      for (const Number& first : std::span(from + (y * columns + x) * channels, channels)) {
        double sum = 0;
        int count = 0;
        for (const int64_t offset : {int64_t{0}, right, down, down + right}) {
          const auto value = static_cast<float>((&first)[offset]);
          if (picture.is_labels || std::isnan(value) || value == picture.no_data) continue;
          sum += value;
          ++count;
        }
        *to++ = count == 0 ? first : static_cast<Number>(sum / count + (std::is_integral_v<Number> ? 0.5 : 0));
      }
    }
  }
  return result;
}

void fill_with_half(const Level& level, const Picture& picture, Spool& half) {
  constexpr int64_t kRows = 64;
  const int64_t columns = 2 * std::max<int64_t>(1, 16384 / picture.pixel_bytes());
  const int size = picture.type.bytes;
  const auto halve = size == 1 ? halved<uint8_t> : size == 2 ? halved<uint16_t> : halved<float>;
  for (int64_t page = 0; page < level.shape[0]; ++page) {
    for (int64_t y = 0; y < level.shape[1]; y += kRows) {
      for (int64_t x = 0; x < level.shape[2]; x += columns) {
        Region box =
            intersect({{page, page + 1}, {y, y + kRows}, {x, x + columns}, {0, level.shape[3]}}, whole(level.shape));
        const std::vector<uint8_t> pixels = halve(level.fetch(box), shape_of(box), picture);
        for (const int axis : {1, 2}) box[axis] = {box[axis].begin / 2, ceil_div(box[axis].end, 2)};
        half.put(box, pixels.data());
      }
    }
  }
}

}  // namespace

ImageFormat format_named_by(const std::filesystem::path& path) {
  const std::string name = lower_case((path.has_filename() ? path : path.parent_path()).filename().string());
  if (name.ends_with(".zarr")) return ImageFormat::zarr;
  if (!path.has_filename()) return ImageFormat::none;
  if (name.ends_with(".png")) return ImageFormat::png;
  if (name.ends_with(".jpg") || name.ends_with(".jpeg")) return ImageFormat::jpeg;
  if (name.ends_with(".ome.tif") || name.ends_with(".ome.tiff")) return ImageFormat::ome_tiff;
  if (name.ends_with(".tif") || name.ends_with(".tiff")) return ImageFormat::tiff;
  if (name.ends_with(".nii")) return ImageFormat::nifti;
  return name.ends_with(".nii.gz") ? ImageFormat::nifti_gz : ImageFormat::none;
}

Canvas::Canvas(const std::filesystem::path& path, Picture picture)
    : path_(path.has_filename() ? path : path.parent_path()),
      format_(format_named_by(path_)),
      picture_(std::move(picture)),
      spool_(path_, picture_.shape, picture_.type.bytes),
      bands_a_page_(ceil_div(picture_.shape[1], kBandRows)) {
  if (format_ == ImageFormat::zarr) {
    require_room_for_store(path_);
  } else {
    encoder_ = make_encoder(file_.emplace(path_), format_, picture_);
  }
  for (int64_t index = 0; index < picture_.shape[0] * bands_a_page_; ++index)
    missing_.push_back(element_count(band(index)));
}

Region Canvas::band(int64_t index) const {
  Region region = whole(picture_.shape);
  const int64_t row = index % bands_a_page_ * kBandRows;
  region[0] = {index / bands_a_page_, index / bands_a_page_ + 1};
  region[1] = intersect(region[1], Range{row, row + kBandRows});
  return region;
}

void Canvas::put(const Region& region, const uint8_t* bytes) {
  spool_.put(region, bytes);
  const std::lock_guard lock(mutex_);
  for (int64_t page = region[0].begin; page < region[0].end; ++page) {
    for (int64_t part = region[1].begin / kBandRows; part * kBandRows < region[1].end; ++part) {
      const int64_t index = page * bands_a_page_ + part;
      missing_[index] -= element_count(intersect(region, band(index)));
    }
  }
  encode_whole_bands();
}

void Canvas::encode_whole_bands() {
  for (; next_band_ < std::ssize(missing_) && missing_[next_band_] == 0; ++next_band_) {
    missing_[next_band_] = -1;  // If encoding fails, no other thread tries again.
    if (!encoder_) continue;
    encoder_->encode(band(next_band_), spool_.level().fetch);
    spool_.release(band(next_band_));
  }
}

void Canvas::write_pyramid() {
  std::list<Spool> smaller;
  std::vector<Level> levels = {spool_.level()};
  for (Shape shape = picture_.shape; std::max(shape[1], shape[2]) > kSmallestLevel;) {
    for (const int axis : {1, 2}) shape[axis] = ceil_div(shape[axis], 2);
    fill_with_half(levels.back(), picture_, smaller.emplace_back(path_, shape, picture_.type.bytes));
    levels.push_back(smaller.back().level());
  }
  if (format_ == ImageFormat::zarr) return write_ome_zarr(path_, picture_, levels);
  (format_ == ImageFormat::ome_tiff ? write_ome_tiff : write_cloud_optimised_tiff)(*file_, picture_, levels);
}

void Canvas::finish() {
  check(next_band_ == std::ssize(missing_), "not every pixel of '{}' was written exactly once", path_.string());
  encoder_ ? encoder_->finish() : write_pyramid();
  encoder_.reset();
  if (file_) file_->commit(false);
}

}  // namespace ortrain::data
