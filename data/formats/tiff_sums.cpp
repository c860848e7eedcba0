#include "data/formats/tiff_sums.h"

#include <zlib.h>

#include <algorithm>

#include "runtime/units.h"

namespace ortrain::data {
namespace {

constexpr int64_t kSumBytes = 4;
constexpr int64_t kPieceBytes = 64 * kKiB;

bool inflates_to_its_end(const InputFile& file, Range place, bool bits_are_reversed) {
  z_stream stream{};
  const std::unique_ptr<z_stream, int (*)(z_stream*)> ending(&stream, inflateEnd);
  std::vector<uint8_t> unused(kPieceBytes);
  int status = inflateInit(&stream);
  for (int64_t at = place.begin; at < place.end && (status == Z_OK || status == Z_BUF_ERROR); at += kPieceBytes) {
    std::string piece = file.bytes_at(at, std::min(kPieceBytes, place.end - at));
    stream.next_in = reinterpret_cast<Bytef*>(piece.data());
    stream.avail_in = piece.size();
    if (bits_are_reversed) TIFFReverseBits(stream.next_in, std::ssize(piece));
    do {
      stream.next_out = unused.data();
      stream.avail_out = unused.size();
      status = inflate(&stream, Z_NO_FLUSH);
    } while (status == Z_OK && stream.avail_out == 0);
  }
  return status == Z_STREAM_END;
}

}  // namespace

bool TiffSums::hold(const TiffFile& tiff, const InputFile& file, uint32_t index, const Block& decoded) {
  const auto compression = tiff.field<uint16_t>(TIFFTAG_COMPRESSION, COMPRESSION_NONE);
  if (compression != COMPRESSION_ADOBE_DEFLATE && compression != COMPRESSION_DEFLATE) return true;
  const uint64_t offset = TIFFGetStrileOffset(tiff.get(), index);
  const uint64_t bytes = TIFFGetStrileByteCount(tiff.get(), index);
  if (offset > file.size() || bytes < kSumBytes) return false;
  if (const std::lock_guard lock(mutex_); sound_.contains(offset)) return true;
  const Range place{static_cast<int64_t>(offset), static_cast<int64_t>(offset + std::min(bytes, file.size() - offset))};
  // Without a predictor or another byte order, the pixels are the very bytes that were summed.
  const uint64_t stored = number_at(file.bytes_at(place.end - kSumBytes, kSumBytes), 0, kSumBytes, true);
  if (stored == adler32_z(1, decoded.data(), decoded.size())) return true;
  if (!inflates_to_its_end(file, place, tiff.field<uint16_t>(TIFFTAG_FILLORDER, 0) == FILLORDER_LSB2MSB)) return false;
  const std::lock_guard lock(mutex_);
  sound_.insert(offset);
  return true;
}

}  // namespace ortrain::data
