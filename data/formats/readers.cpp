#include "data/formats/readers.h"

#include <numeric>

namespace ortrain::data {

Format format_of(const std::filesystem::path& path) {
  using namespace std::string_view_literals;
  const std::string head = InputFile(path).first_bytes(32);
  if (head.starts_with("\x89PNG")) return Format::png;
  if (head.starts_with("\xff\xd8\xff")) return Format::jpeg;
  if (head.starts_with("GIF87a") || head.starts_with("GIF89a")) return Format::gif;
  if (head.starts_with("\x93NUMPY")) return Format::npy;
  // Text may begin with these two letters too, but not go on with the small size of a header.
  if (head.starts_with("BM") && head.size() >= 18 && number_at(head, 14, 4) <= 124) return Format::bmp;
  for (std::string_view magic : {"II*\0"sv, "MM\0*"sv, "II+\0"sv, "MM\0+"sv}) {
    if (head.starts_with(magic)) return Format::tiff;
  }
  return is_nifti(path) ? Format::nifti : Format::unknown;
}

int exif_orientation(std::string_view exif) {
  constexpr uint64_t kOrientationTag = 0x112;
  constexpr uint64_t kLongType = 4;
  constexpr uint64_t kEntryBytes = 12;
  if (!exif.starts_with("II") && !exif.starts_with("MM")) return 1;
  const auto at = [&](uint64_t offset, int count) { return number_at(exif, offset, count, exif.front() == 'M'); };
  const uint64_t directory = at(4, 4);
  for (uint64_t index = 0; index < at(directory, 2); ++index) {
    const uint64_t entry = directory + 2 + index * kEntryBytes;
    if (at(entry, 2) != kOrientationTag) continue;
    const uint64_t value = at(entry + 8, at(entry + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

Raster upright(const Raster& stored, int orientation) {
  const int rows = static_cast<int>(stored.shape().size()) - 3;
  Raster result = stored;
  if (orientation >= 5 && orientation <= 8) {
    std::vector<int> permutation(stored.shape().size());
    std::iota(permutation.begin(), permutation.end(), 0);
    std::swap(permutation[rows], permutation[rows + 1]);
    result = transposed(result, permutation);
    orientation -= 4;
  }
  if (orientation == 2 || orientation == 3) result = flipped(result, rows + 1);
  if (orientation == 3 || orientation == 4) result = flipped(result, rows);
  return result;
}

}  // namespace ortrain::data
