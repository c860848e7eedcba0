#include "data/output/canvas.h"

#include <fcntl.h>
#include <unistd.h>

#include "runtime/error.h"
#include "runtime/units.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

constexpr int64_t kMostInMemory = 8 * kMiB;

std::unique_ptr<Encoder> make_encoder(AtomicFile& file, const Picture& picture) {
  const ImageFormat format = format_named_by(file.target());
  if (format == ImageFormat::tiff) return tiff_encoder(file, picture);
  if (format == ImageFormat::png) return png_encoder(file, picture);
  if (format == ImageFormat::jpeg) return jpeg_encoder(file, picture);
  return nifti_encoder(file, picture, format == ImageFormat::nifti_gz);
}

// Repeats pread or pwrite until all bytes have moved.
template <typename Call, typename Byte>
bool move_all(Call call, int descriptor, Byte* bytes, int64_t count, int64_t offset) {
  for (int64_t done = 0; done < count;) {
    const ssize_t moved = call(descriptor, bytes + done, count - done, offset + done);
    if (moved > 0) done += moved;
    if (moved == 0 || (moved < 0 && errno != EINTR)) return false;
  }
  return true;
}

}  // namespace

ImageFormat format_named_by(const std::filesystem::path& path) {
  const std::string name = lower_case(path.filename().string());
  if (name.ends_with(".png")) return ImageFormat::png;
  if (name.ends_with(".jpg") || name.ends_with(".jpeg")) return ImageFormat::jpeg;
  if (name.ends_with(".tif") || name.ends_with(".tiff")) return ImageFormat::tiff;
  if (name.ends_with(".nii")) return ImageFormat::nifti;
  return name.ends_with(".nii.gz") ? ImageFormat::nifti_gz : ImageFormat::none;
}

Canvas::Canvas(const std::filesystem::path& path, Picture picture)
    : picture_(std::move(picture)),
      file_(path),
      encoder_(make_encoder(file_, picture_)),
      bands_a_page_(ceil_div(picture_.shape[1], kBandRows)) {
  for (int64_t index = 0; index < picture_.shape[0] * bands_a_page_; ++index)
    missing_.push_back(element_count(band(index)));
  if (const int64_t bytes = element_count(picture_.shape) * picture_.type.bytes; bytes <= kMostInMemory) {
    memory_.resize(bytes);
    return;
  }
  std::string name = (path.parent_path() / ".ortrain-rows-XXXXXX").string();
  spool_ = mkostemp(name.data(), O_CLOEXEC);
  require_io(spool_ >= 0);
  unlink(name.c_str());
}

Canvas::~Canvas() {
  if (spool_ >= 0) close(spool_);
}

Region Canvas::band(int64_t index) const {
  Region region = whole(picture_.shape);
  const int64_t row = index % bands_a_page_ * kBandRows;
  region[0] = {index / bands_a_page_, index / bands_a_page_ + 1};
  region[1] = intersect(region[1], Range{row, row + kBandRows});
  return region;
}

void Canvas::require_io(bool done) const {
  if (done) return;
  fail("cannot write '{}': {}. Free some space on that disk, or write elsewhere.", file_.target().string(),
       std::generic_category().message(errno));
}

void Canvas::put(const Region& region, const uint8_t* bytes) {
  const int size = picture_.type.bytes;
  if (spool_ < 0) {
    copy_box(region, bytes, region, memory_.data(), whole(picture_.shape), size);
  } else {
    for_each_run(region, picture_.shape, [&](int64_t offset, int64_t count) {
      require_io(move_all(pwrite, spool_, bytes, count * size, offset * size));
      bytes += count * size;
    });
  }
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
  while (next_band_ < std::ssize(missing_) && missing_[next_band_] == 0) {
    const Region rows = band(next_band_);
    missing_[next_band_] = -1;  // If encoding fails, no other thread tries again.
    encoder_->encode(rows, [this](const Region& region) { return fetch(region); });
    ++next_band_;
    if (spool_ < 0) continue;
    // A file system that cannot do this only keeps the space until the end.
    fallocate(spool_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              offset_of(rows, whole(picture_.shape)) * picture_.type.bytes, element_count(rows) * picture_.type.bytes);
  }
}

std::vector<uint8_t> Canvas::fetch(const Region& region) const {
  const int size = picture_.type.bytes;
  std::vector<uint8_t> bytes(element_count(region) * size);
  if (spool_ < 0) {
    copy_box(region, memory_.data(), whole(picture_.shape), bytes.data(), region, size);
    return bytes;
  }
  uint8_t* to = bytes.data();
  for_each_run(region, picture_.shape, [&](int64_t offset, int64_t count) {
    require_io(move_all(pread, spool_, to, count * size, offset * size));
    to += count * size;
  });
  return bytes;
}

void Canvas::finish() {
  check(next_band_ == std::ssize(missing_), "not every pixel of '{}' was written exactly once",
        file_.target().string());
  encoder_->finish();
  encoder_.reset();
  file_.commit(false);
}

}  // namespace ortrain::data
