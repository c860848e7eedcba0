#include "data/formats/zarr_array.h"

#include <absl/crc/crc32c.h>
#include <blosc.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>

#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;
using Codec = ZarrArray::Codec;

constexpr int64_t kMostChunkBytes = kGiB;
constexpr int64_t kMostChunks = int64_t{1} << 32;
constexpr int64_t kChecksumBytes = 4;
constexpr int64_t kIndexEntryBytes = 16;

bool inflate_into(std::string_view packed, Block& numbers) {
  constexpr int kZlibOrGzip = MAX_WBITS + 32;
  z_stream stream{.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(packed.data())),
                  .avail_in = static_cast<uInt>(packed.size()),
                  .next_out = numbers.data(),
                  .avail_out = static_cast<uInt>(numbers.size())};
  if (inflateInit2(&stream, kZlibOrGzip) != Z_OK) return false;
  const bool done = inflate(&stream, Z_FINISH) == Z_STREAM_END && stream.avail_out == 0;
  inflateEnd(&stream);
  return done;
}

// The bytes before the CRC-32C that they end in.
std::string_view checked(const fs::path& path, std::string_view bytes, std::string_view what) {
  const std::string_view content = bytes.substr(0, bytes.size() - std::min<size_t>(kChecksumBytes, bytes.size()));
  if (number_at(bytes, content.size(), kChecksumBytes) != static_cast<uint32_t>(absl::ComputeCrc32c(content)))
    fail_damaged(path, text("the checksum of {} is wrong", what));
  return content;
}

// Whether the bytes held exactly a chunk.
bool unpack(const fs::path& path, const std::vector<Codec>& codecs, std::string_view packed, Block& numbers) {
  const auto size = static_cast<size_t>(numbers.size());
  size_t claimed = 0;
  for (auto codec = codecs.rbegin(); codec != codecs.rend(); ++codec) {
    switch (*codec) {
      case Codec::checksum:
        packed = checked(path, packed, "a chunk");
        break;
      case Codec::blosc:
        return blosc_cbuffer_validate(packed.data(), packed.size(), &claimed) == 0 && claimed == size &&
               blosc_decompress_ctx(packed.data(), numbers.data(), size, 1) == numbers.size();
      case Codec::zstd:
        return ZSTD_decompress(numbers.data(), size, packed.data(), packed.size()) == size;
      case Codec::deflate:
        return inflate_into(packed, numbers);
    }
  }
  return packed.size() == size && packed.copy(reinterpret_cast<char*>(numbers.data()), size) == size;
}

std::string_view view_of(const Block& block) {
  return {reinterpret_cast<const char*>(block.data()), static_cast<size_t>(block.size())};
}

// Where a chunk lies in its shard's file; absent if it was never written.
std::optional<Range> find_in_shard(const ZarrArray& array, const fs::path& path, const InputFile& file,
                                   const Shape& index, Opening& opening) {
  int64_t entry = 0;
  int64_t entries = 1;
  // The shard's index is kept among the chunks, so that it is checked once, under a key that is longer than theirs.
  Shape key = {0};
  for (size_t axis = 0; axis < index.size(); ++axis) {
    const int64_t count = array.shard_shape[axis] / array.chunk_shape[axis];
    entry = entry * count + index[axis] % count;
    entries *= count;
    key.push_back(index[axis] / count);
  }
  const int64_t index_bytes = entries * kIndexEntryBytes + (array.index_has_checksum ? kChecksumBytes : 0);
  if (index_bytes > file.size()) fail_damaged(path, "the shard is smaller than its index");
  const SharedBlock table = opening.get(key, index_bytes, [&] {
    Block stored(index_bytes);
    file.read(array.index_at_end ? file.size() - index_bytes : 0, stored.data(), index_bytes);
    if (array.index_has_checksum) checked(path, view_of(stored), "its index");
    return stored;
  });
  const std::string_view bytes = view_of(*table).substr(entry * kIndexEntryBytes);
  const uint64_t offset = number_at(bytes, 0, 8);
  const uint64_t size = number_at(bytes, 8, 8);
  if (offset == UINT64_MAX && size == UINT64_MAX) return std::nullopt;
  if (size > file.size() || offset > file.size() - size) fail_damaged(path, "its index points outside the shard");
  return Range{static_cast<int64_t>(offset), static_cast<int64_t>(offset + size)};
}

std::optional<Block> read_chunk(const ZarrArray& array, const Shape& index, Opening& opening) {
  const bool is_sharded = !array.shard_shape.empty();
  std::string key = array.key_prefix;
  for (size_t axis = 0; axis < index.size(); ++axis) {
    if (!key.empty()) key += array.separator;
    key += std::to_string(is_sharded ? index[axis] / (array.shard_shape[axis] / array.chunk_shape[axis]) : index[axis]);
  }
  const fs::path path = path_within(array.store, array.folder, key);
  if (std::error_code error; !fs::exists(fs::symlink_status(path, error)) && error != std::errc::permission_denied)
    return std::nullopt;
  const InputFile file(path);
  const std::optional<Range> place =
      is_sharded ? find_in_shard(array, path, file, index, opening) : Range{0, file.size()};
  if (!place) return std::nullopt;
  Block numbers(element_count(array.chunk_shape) * array.type.bytes);
  if (place->size() > 2 * numbers.size() + kKiB ||
      !unpack(path, array.codecs, file.bytes_at(place->begin, place->size()), numbers))
    fail_damaged(path, "a chunk does not hold the pixels that its array claims");
  return array.type.converted(std::move(numbers));
}

}  // namespace

void ZarrArray::validate() const {
  const auto is_size = [&](const Shape& sides) {
    return sides.size() == shape.size() &&
           std::ranges::all_of(sides, [](int64_t side) { return side > 0 && side <= INT32_MAX; });
  };
  if (shape.size() < 2 || shape.size() > kMaxRank || !is_size(shape) || !is_size(chunk_shape) ||
      !(shard_shape.empty() || is_size(shard_shape))) {
    fail_damaged(folder, text("it claims an image of {} in chunks of {}", to_string(shape), to_string(chunk_shape)));
  }
  double bytes = type.bytes;
  double count = 1;
  double elements = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!shard_shape.empty() && shard_shape[axis] % chunk_shape[axis] != 0)
      fail_damaged(folder, "its shards are not made of whole chunks");
    const int64_t side = round_up(shape[axis], (shard_shape.empty() ? chunk_shape : shard_shape)[axis]);
    bytes *= static_cast<double>(chunk_shape[axis]);
    count *= static_cast<double>(side) / static_cast<double>(chunk_shape[axis]);
    elements *= static_cast<double>(side);
  }
  if (bytes > kMostChunkBytes || count > kMostChunks || elements > 0x1p48) {
    fail(
        "'{}' is damaged or too large: it claims {} values in chunks of {}. The limits are 2^48 values, 2^32 chunks "
        "and "
        "1 GiB a chunk: save it with other chunks.",
        folder.string(), to_string(shape), to_string(chunk_shape));
  }
}

int64_t ZarrArray::chunks() const {
  int64_t count = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) count *= ceil_div(shape[axis], chunk_shape[axis]);
  return count;
}

fs::path path_within(const fs::path& store, const fs::path& folder, const fs::path& name) {
  std::error_code error;
  fs::path path = fs::weakly_canonical(folder / name, error);
  if (error) fail("cannot read '{}': {}. Check its permissions.", (folder / name).string(), error.message());
  if (std::ranges::mismatch(store, path).in1 != store.end()) {
    fail("'{}' in '{}' leads outside that store, where nothing is read. If it is a link, copy the store with cp -rL.",
         name.string(), store.string());
  }
  return path;
}

Raster pixels_of(const std::shared_ptr<const ZarrArray>& array, const std::shared_ptr<Opening>& opening) {
  const Coding coding = array->type.coding();
  const std::vector<int> to_array = inverse_permutation(array->order);
  const auto chunk_at = [=](const Shape& index) {
    return opening->get(index, array->chunk_bytes(), [&] {
      if (std::optional<Block> chunk = read_chunk(*array, permuted(index, to_array), *opening))
        return std::move(*chunk);
      Block absent(array->chunk_bytes());
      fill(absent, coding, array->fill_value);
      return absent;
    });
  };
  const Raster stored(permuted(array->shape, array->order), coding, [=](const Region& region, void* to) {
    read_blocks(permuted(array->chunk_shape, array->order), coding.bytes(), region, to, chunk_at);
  });
  return transposed(stored, to_array);
}

}  // namespace ortrain::data
