// OME-Zarr 0.4, which the most viewers open: a chunk for each tile of each channel, packed by blosc.
#include <blosc.h>

#include <cmath>
#include <cstdlib>

#include "data/formats/encoders.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kChunkSide = 512;
constexpr int kCompressionLevel = 3;

class StoreWriter {
 public:
  StoreWriter(fs::path target, const Picture& picture)
      : target_(std::move(target)), picture_(picture), slices_(picture.shape[0] / picture.frames) {
    std::string name = (target_.parent_path() / ".ortrain-store-XXXXXX").string();
    if (mkdtemp(name.data()) == nullptr) require({errno, std::generic_category()});
    hidden_ = name;
  }
  ~StoreWriter() {
    std::error_code ignored;
    fs::remove_all(hidden_, ignored);
  }
  StoreWriter(const StoreWriter&) = delete;
  StoreWriter& operator=(const StoreWriter&) = delete;

  void write(const std::vector<Level>& levels) const {
    for (size_t level = 0; level < levels.size(); ++level) write_array(std::to_string(level), levels[level]);
    put(".zgroup", R"({"zarr_format": 2})");
    put(".zattrs", attributes(levels.size()));
    require_room_for_store(target_);
    std::error_code error;
    fs::rename(target_, hidden_ / "old", error);
    fs::rename(hidden_ / "new", target_, error);
    if (std::error_code ignored; error) fs::rename(hidden_ / "old", target_, ignored);
    require(error);
  }

 private:
  void require(std::error_code error) const {
    if (error)
      fail("cannot write '{}': {}. Choose a place that is writable and has room.", target_.string(), error.message());
  }

  void put(const fs::path& name, std::string_view content) const {
    const fs::path path = hidden_ / "new" / name;
    std::error_code error;
    fs::create_directories(path.parent_path(), error);
    require(error);
    AtomicFile file(path);
    file.append(content);
    file.commit(false);
  }

  // Of time, channel, depth, rows and columns, those that the store has.
  template <typename Entry>
  std::string along_axes(const std::array<Entry, 5>& entries, std::string_view separator = ", ") const {
    std::string list;
    for (size_t axis = 0; axis < entries.size(); ++axis) {
      if ((axis == 0 && picture_.frames == 1) || (axis == 2 && slices_ == 1)) continue;
      list += text("{}{}", list.empty() ? "" : separator, entries[axis]);
    }
    return list;
  }

  std::string attributes(size_t levels) const {
    const WorldPlace place = picture_.placement ? *picture_.placement : WorldPlace{};
    const Triple spacing = place.affine().spacing();
    // Only a place with no turn can be said here.
    const Triple origin = place.frame == WorldPlace::Frame::spacing ? place.affine().origin : Triple{};
    const auto space = [&](char name) {
      return text(R"({{"name": "{}", "type": "space"{}}})", name,
                  place.unit.empty() ? "" : text(R"(, "unit": "{}")", place.unit));
    };
    std::vector<std::string> datasets;
    for (size_t level = 0; level < levels; ++level) {
      const double factor = std::ldexp(1, static_cast<int>(level));
      const double shift = (factor - 1) / 2;
      datasets.push_back(text(
          R"({{"path": "{}", "coordinateTransformations": [{{"type": "scale", "scale": [{}]}}, {{"type": "translation", "translation": [{}]}}]}})",
          level, along_axes<double>({1, 1, spacing[2], spacing[1] * factor, spacing[0] * factor}),
          along_axes<double>({0, 0, origin[2], origin[1] + shift * spacing[1], origin[0] + shift * spacing[0]})));
    }
    return text(R"({{"multiscales": [{{"version": "0.4", "name": "result", "axes": [{}], "datasets": [{}]}}]}})",
                along_axes<std::string>({R"({"name": "t", "type": "time"})", R"({"name": "c", "type": "channel"})",
                                         space('z'), space('y'), space('x')}),
                listing(datasets, SIZE_MAX));
  }

  void write_array(const fs::path& folder, const Level& level) const {
    const Shape& shape = level.shape;
    const int64_t rows = std::min(kChunkSide, shape[1]);
    const int64_t columns = std::min(kChunkSide, shape[2]);
    const int size = picture_.type.bytes;
    const float gap = picture_.no_data.value_or(0);
    put(folder / ".zarray",
        text(R"({{"zarr_format": 2, "shape": [{}], "chunks": [{}], "dtype": "{}{}{}", "fill_value": {}, "order": "C", )"
             R"("filters": null, "dimension_separator": "/", )"
             R"("compressor": {{"id": "blosc", "cname": "zstd", "clevel": {}, "shuffle": 1, "blocksize": 0}}}})",
             along_axes<int64_t>({picture_.frames, shape[3], slices_, shape[1], shape[2]}),
             along_axes<int64_t>({1, 1, 1, rows, columns}), size == 1 ? '|' : '<',
             picture_.type.is_integer() ? 'u' : 'f', size, std::isnan(gap) ? R"("NaN")" : text("{}", gap),
             kCompressionLevel));
    std::string packed(rows * columns * size + BLOSC_MAX_OVERHEAD, '\0');
    for (int64_t page = 0; page < shape[0]; ++page) {
      for (int64_t y = 0; y < shape[1]; y += rows) {
        for (int64_t x = 0; x < shape[2]; x += columns) {
          const Region place = {{y, y + rows}, {x, x + columns}};
          const Region part = intersect(place, whole({shape[1], shape[2]}));
          const std::vector<uint8_t> pixels = level.fetch({{page, page + 1}, part[0], part[1], {0, shape[3]}});
          for (int64_t c = 0; c < shape[3]; ++c) {
            std::vector<uint8_t> chunk(rows * columns * size);
            copy_box(part, some_channels(pixels, picture_, {c, c + 1}).data(), part, chunk.data(), place, size);
            const int bytes = blosc_compress_ctx(kCompressionLevel, BLOSC_SHUFFLE, size, chunk.size(), chunk.data(),
                                                 packed.data(), packed.size(), "zstd", 0, 1);
            check(bytes > 0, "packing a chunk");
            put(folder / along_axes<int64_t>({page / slices_, c, page % slices_, y / rows, x / columns}, "/"),
                std::string_view(packed).substr(0, bytes));
          }
        }
      }
    }
  }

  fs::path target_;
  const Picture& picture_;
  int64_t slices_;
  fs::path hidden_;  // Holds the new store until it is whole, and then the old one until it is removed.
};

}  // namespace

void require_room_for_store(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error) || (fs::is_directory(path, error) && fs::is_empty(path, error))) return;
  // A store may hold far more than one image, such as somebody's labels, so only our own is replaced.
  const fs::path attributes = path / ".zattrs";
  constexpr int64_t kHeadBytes = 64;
  if (fs::exists(attributes, error) && !fs::exists(path / "labels", error) &&
      InputFile(attributes)
          .first_bytes(kHeadBytes)
          .starts_with(R"({"multiscales": [{"version": "0.4", "name": "result")")) {
    return;
  }
  fail("'{}' exists, and is not just an earlier result. Remove it, or choose another --out.", path.string());
}

void write_ome_zarr(const fs::path& path, const Picture& picture, const std::vector<Level>& levels) {
  StoreWriter(path, picture).write(levels);
}

}  // namespace ortrain::data
