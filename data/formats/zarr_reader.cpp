// The metadata of OME-Zarr 0.4 and 0.5, and of plain Zarr arrays that name their axes.
#include <algorithm>
#include <numeric>
#include <utility>

#include "data/formats/json.h"
#include "data/formats/readers.h"
#include "data/formats/zarr_array.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

namespace fs = std::filesystem;
using Codec = ZarrArray::Codec;

constexpr int kMostSeries = 4096;
constexpr std::string_view kLetters = "tzyxc";  // Of each Axis.

class ZarrReader {
 public:
  ZarrReader(const fs::path& path, const ReadOptions& options)
      : path_(path), store_(fs::canonical(path)), options_(options) {}

  std::vector<Stack> read() const {
    if (is_array(store_)) return {plain_stack()};
    const Json attributes = attributes_of(store_);
    if (attributes.contains("multiscales")) return {stack_of(store_, attributes)};
    // bioformats2raw numbers the images of its source, and puts the label and overview of a slide after it.
    std::vector<Stack> stacks;
    for (int number = 0; attributes.contains("bioformats2raw.layout") && number < kMostSeries; ++number) {
      const fs::path group = path_within(store_, store_, std::to_string(number));
      const Json series = attributes_of(group);
      if (!series.contains("multiscales")) break;
      const std::string name = series.at("multiscales").at(0).value("name", "");
      if (stacks.empty() || (name != "label image" && name != "macro image")) stacks.push_back(stack_of(group, series));
    }
    if (!stacks.empty()) return stacks;
    fail("'{}' is {}, and no image. Give the folder of an image inside it{}.", path_.string(),
         attributes.contains("plate") ? "a plate" : "a group of Zarr arrays",
         attributes.contains("plate") ? ", such as A/1/0" : "");
  }

 private:
  // An empty object if there is no such file.
  Json json_in(const fs::path& folder, const char* name) const {
    const fs::path file = path_within(store_, folder, name);
    if (std::error_code error; !fs::exists(file, error)) return Json::object();
    Json json = parse_json(file, InputFile(file).first_bytes(kMostMetadataBytes + 1));
    if (!json.is_object()) fail_damaged(file, "it is not the JSON that Zarr writes");
    return json;
  }

  bool is_array(const fs::path& folder) const {
    return !json_in(folder, ".zarray").empty() || json_in(folder, "zarr.json").value("node_type", "") == "array";
  }

  Json attributes_of(const fs::path& folder) const {
    const Json attributes = json_in(folder, "zarr.json").value("attributes", json_in(folder, ".zattrs"));
    return attributes.contains("ome") ? attributes.at("ome") : attributes;
  }

  [[noreturn]] void fail_unsupported(std::string_view what) const {
    fail("'{}' uses {}, which is not read. Save it as plain numbers with blosc, zstd, gzip or no compression.",
         path_.string(), what);
  }

  void add_codec(ZarrArray& array, const std::string& name) const {
    if (name == "crc32c") return array.codecs.push_back(Codec::checksum);
    if (!array.codecs.empty() || (name != "blosc" && name != "zstd" && name != "gzip" && name != "zlib"))
      fail_unsupported(text("the codec '{}'", name));
    array.codecs.push_back(name == "blosc" ? Codec::blosc : name == "zstd" ? Codec::zstd : Codec::deflate);
  }

  void read_version_2(const Json& json, ZarrArray& array) const {
    array.chunk_shape = json.at("chunks").get<Shape>();
    array.type = NumberType::named(json.at("dtype").is_string() ? json.at("dtype").get<std::string>() : "");
    array.separator = json.value("dimension_separator", ".") == "/" ? '/' : '.';
    if (json.value("order", "C") == "F") std::ranges::reverse(array.order);
    if (!json.value("filters", Json()).empty()) fail_unsupported("filters");
    if (const Json codec = json.value("compressor", Json()); !codec.is_null()) add_codec(array, codec.at("id"));
  }

  void read_codecs(const Json& codecs, ZarrArray& array) const {
    for (const Json& codec : codecs) {
      std::string name = codec.at("name");
      if (name.starts_with("numcodecs.")) name.erase(0, name.find('.') + 1);
      const Json settings = codec.value("configuration", Json::object());
      if (name == "bytes") {
        array.type.big_endian = settings.value("endian", "little") == "big";
      } else if (name == "transpose") {
        const std::vector<int> order = settings.at("order");
        if (!std::ranges::is_sorted(array.order) || !std::ranges::is_permutation(order, array.order))
          fail_unsupported("a strange order of axes");
        array.order = order;
      } else if (name == "sharding_indexed") {
        if (codecs.size() > 1 || !array.shard_shape.empty()) fail_unsupported("codecs around its shards");
        array.shard_shape = std::exchange(array.chunk_shape, settings.at("chunk_shape").get<Shape>());
        array.index_at_end = settings.value("index_location", "end") == "end";
        array.index_has_checksum = settings.at("index_codecs").size() > 1;
        read_codecs(settings.at("codecs"), array);
      } else {
        add_codec(array, name);
      }
    }
  }

  void read_version_3(const Json& json, ZarrArray& array) const {
    array.chunk_shape = json.at("chunk_grid").at("configuration").at("chunk_shape").get<Shape>();
    // "uint16" is "<u2".
    const std::string type = json.at("data_type").is_string() ? json.at("data_type").get<std::string>() : "?";
    const int bits = to_number<int>(type.substr(type.find_last_not_of("0123456789") + 1)).value_or(0);
    array.type =
        NumberType::named(type == "bool" ? "|b1" : text("<{:.1}{}", type.starts_with('b') ? "?" : type, bits / 8));
    const Json& keys = json.at("chunk_key_encoding");
    const bool is_old = keys.at("name") == "v2";
    array.key_prefix = is_old ? "" : "c";
    array.separator =
        keys.value("configuration", Json::object()).value("separator", is_old ? "." : "/") == "/" ? '/' : '.';
    if (!json.value("storage_transformers", Json()).empty()) fail_unsupported("storage transformers");
    read_codecs(json.at("codecs"), array);
  }

  ZarrArray array_in(const fs::path& folder) const {
    if (!is_array(folder)) fail_damaged(path_, text("it lacks the array '{}'", folder.filename().string()));
    const Json old = json_in(folder, ".zarray");
    const Json json = old.empty() ? json_in(folder, "zarr.json") : old;
    ZarrArray array{.store = store_, .folder = folder, .shape = json.at("shape").get<Shape>()};
    array.order.resize(std::min<size_t>(array.shape.size(), kMaxRank));
    std::iota(array.order.begin(), array.order.end(), 0);
    old.empty() ? read_version_3(json, array) : read_version_2(json, array);
    if (!array.type.is_supported()) fail_unsupported("a type of record, text or complex number");
    const Json fill = json.value("fill_value", Json());
    array.fill_value = fill.is_number()   ? static_cast<float>(fill.get<double>())
                       : fill.is_string() ? to_number<float>(fill.get<std::string>()).value_or(NAN)
                                          : static_cast<float>(fill == true);
    array.validate();
    return array;
  }

  // `letters` has one of kLetters for each axis of the array.
  Stack stack_of(ZarrArray array, std::string letters, WorldPlace place) const {
    const auto is_known = [&](char letter) {
      return kLetters.find(letter) != std::string::npos && std::ranges::count(letters, letter) == 1;
    };
    if (letters.size() != array.shape.size() || !std::ranges::all_of(letters, is_known) || !is_known('x') ||
        !is_known('y')) {
      fail("'{}' does not say which of its axes ({}) are time, channels, depth, rows and columns. Save it as OME-Zarr.",
           path_.string(), to_string(array.shape));
    }
    // Absent axes are added last, so that an array whose others are in order needs no copy.
    std::vector<int> permutation;
    std::vector<int> absent;
    for (int axis = 0; axis < std::ssize(kLetters); ++axis) {
      const size_t at = letters.find(kLetters[axis]);
      at == std::string::npos ? absent.push_back(axis) : permutation.push_back(static_cast<int>(at));
    }
    const NumberType type = array.type;
    Stack stack{.image = {.full_scale =
                              type.is_integer() && type.bytes <= 2 ? static_cast<float>((1 << 8 * type.bytes) - 1) : 1,
                          .integers = type.is_integer(),
                          .is_measurement = true,
                          .placement = std::make_shared<WorldPlace>(std::move(place))},
                .decoded_bytes = array.chunks() * array.chunk_bytes()};
    if (std::isnan(array.fill_value) && !type.is_integer()) stack.image.no_data = NAN;
    stack.block_bytes = std::min(stack.decoded_bytes, std::max(array.chunk_bytes(), Opening::kMostBytes));
    stack.pixels = [=, array = std::make_shared<const ZarrArray>(std::move(array)), cache = options_.cache,
                    source = options_.cache->new_source()] {
      Raster pixels = transposed(pixels_of(array, std::make_shared<Opening>(cache, source)), permutation);
      for (const int axis : absent) pixels = with_axis(pixels, axis);
      return pixels;
    };
    stack.shape = stack.pixels().shape();
    return stack;
  }

  static char letter_of(const Json& axis) {
    const std::string name = lower_case(axis.is_object()   ? axis.value("name", "")
                                        : axis.is_string() ? axis.get<std::string>()
                                                           : "");
    const std::string type = axis.is_object() ? axis.value("type", "") : "";
    if (type == "time" || name == "time") return 't';
    if (type == "channel" || name == "channel" || name == "band") return 'c';
    return name.size() == 1 ? name.front() : '?';
  }

  Stack plain_stack() const {
    ZarrArray array = array_in(store_);
    std::string letters;
    for (const Json& name : json_in(store_, "zarr.json")
                                .value("dimension_names", attributes_of(store_).value("_ARRAY_DIMENSIONS", Json())))
      letters += letter_of(name);
    if (letters.empty() && array.shape.size() == 2) letters = "yx";
    return stack_of(std::move(array), letters, {});
  }

  // Of a pyramid, the full resolution.
  Stack stack_of(const fs::path& group, const Json& attributes) const {
    const Json& pyramid = attributes.at("multiscales").at(0);
    const Json& level = pyramid.at("datasets").at(0);
    const Json axes = pyramid.value("axes", Json::array({"t", "c", "z", "y", "x"}));
    std::string letters;
    for (const Json& axis : axes) letters += letter_of(axis);
    WorldPlace place;
    Grid grid;
    const auto unit_of = [&](size_t axis) {
      return unit_named(axes.at(axis).is_object() ? axes.at(axis).value("unit", "") : "");
    };
    if (letters.find('x') != std::string::npos) place.unit = unit_of(letters.find('x'));
    for (int along = 0; along < 3; ++along) {
      const size_t axis = letters.find("xyz"[along]);
      if (axis == std::string::npos) continue;
      const auto apply = [&](double scale, double shift) {
        grid.scale[along] *= scale;
        grid.shift[along] = grid.shift[along] * scale + shift;
      };
      for (const Json* owner : {&level, &pyramid}) {
        for (const Json& step : owner->value("coordinateTransformations", Json::array())) {
          if (step.contains("scale")) place.frame = WorldPlace::Frame::spacing;
          if (step.contains("scale")) apply(step.at("scale").at(axis), 0);
          if (step.contains("translation")) apply(1, step.at("translation").at(axis));
        }
      }
      if (!place.unit.empty() && !unit_of(axis).empty())
        apply(millimetres_in(unit_of(axis)) / millimetres_in(place.unit), 0);
    }
    place.file_affine = grid.within({});
    return stack_of(array_in(path_within(store_, group, level.at("path").get<std::string>())), letters, place);
  }

  fs::path path_;
  fs::path store_;
  const ReadOptions& options_;
};

}  // namespace

std::vector<Stack> read_zarr(const fs::path& path, const ReadOptions& options) {
  try {
    return ZarrReader(path, options).read();
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    fail_damaged(path, text("its metadata is not as Zarr has it ({})", cause.substr(cause.find("] ") + 2)));
  }
}

}  // namespace ortrain::data
