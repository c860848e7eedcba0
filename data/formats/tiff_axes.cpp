#include "data/formats/tiff_axes.h"

#include <algorithm>

#include "data/formats/json.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

using Axes = std::vector<std::pair<Axis, int64_t>>;

// What follows `key` up to the end of its line or entry; empty if it is absent.
std::string value_after(std::string_view description, std::string_view key) {
  const size_t at = description.find(key);
  if (at == std::string_view::npos) return "";
  description.remove_prefix(at + key.size());
  return std::string(description.substr(0, description.find_first_of("\r\n|")));
}

int64_t imagej_count(const TiffFacts& facts, std::string_view name) {
  const std::string value = value_after(facts.description, text("\n{}=", name));
  return std::clamp<int64_t>(to_number<int64_t>(value).value_or(1), 1, INT32_MAX);
}

WorldPlace spaced(const Triple& spacing, std::string unit) {
  if (!std::ranges::all_of(spacing, [](double side) { return side > 0 && std::isfinite(side); })) return {};
  return {.frame = WorldPlace::Frame::spacing, .file_affine = Grid{spacing}.within({}), .unit = std::move(unit)};
}

Series imagej_series(const TiffFacts& facts, const ReadOptions& options) {
  int64_t channels = imagej_count(facts, "channels");
  // Programs that save some slices of a stack often keep its description.
  if (facts.pages == 1) channels = 1;
  if (facts.pages % channels != 0) fail_damaged(facts.path, "its last page lacks channels");
  int64_t frames = imagej_count(facts, "frames");
  if (options.ignores_metadata || facts.pages / channels != frames * imagej_count(facts, "slices")) frames = 1;
  Series series = series_along({{kTime, frames}, {kDepth, facts.pages / channels / frames}, {kChannels, channels}});
  if (const std::string unit = unit_named(value_after(facts.description, "\nunit=")); !unit.empty()) {
    const double depth = to_number<double>(value_after(facts.description, "\nspacing=")).value_or(1);
    series.place = spaced({1 / facts.pixels_a_unit[0], 1 / facts.pixels_a_unit[1], std::abs(depth)}, unit);
  }
  return series;
}

// The array that tifffile was given. Axes that it was not told of are 'Q'.
struct Shaped {
  Shape shape;
  std::string axes;
  bool truncated = false;

  explicit Shaped(const TiffFacts& facts) {
    const Json json = parse_json(facts.path, facts.description);
    if (!json.is_object() || !json.contains("shape") || !json["shape"].is_array()) return;
    for (const Json& side : json["shape"])
      shape.push_back(side.is_number_unsigned() ? std::clamp<uint64_t>(side.get<uint64_t>(), 1, UINT32_MAX) : 1);
    if (json.contains("axes") && json["axes"].is_string()) axes = json["axes"].get<std::string>();
    if (axes.size() != shape.size()) axes.assign(shape.size(), 'Q');
    truncated = json.contains("truncated") && json["truncated"] == true;
  }
};

std::optional<Series> shaped_series(const TiffFacts& facts, const ReadOptions& options) {
  const Shaped array(facts);
  // The leading axes whose sizes make up the pages. A file of several arrays has none such.
  size_t outer = 0;
  int64_t pages = 1;
  while (outer < array.shape.size() && pages < facts.pages) pages *= array.shape[outer++];
  if (pages != facts.pages || pages == 1) return std::nullopt;
  const bool is_grey = facts.page_shape[3] == 1;
  const auto is_unnamed = [&](size_t axis) {
    return std::string_view("TZCS").find(array.axes[axis]) == std::string::npos;
  };
  const auto may_be_channels = [&](size_t axis) {
    return is_grey && options.channels > 1 && is_unnamed(axis) && array.shape[axis] == options.channels;
  };
  const size_t last = array.shape.size() - 1;
  bool has_channels = array.axes.find_first_of("CS") < outer;
  const bool is_sideways = is_grey && last == outer + 1 && !has_channels &&
                           (array.axes.ends_with("YXC") || array.axes.ends_with("YXS") ||
                            (array.axes[last] == 'Q' && may_be_channels(last)));
  if (is_sideways) {
    if (outer > 2 && options.volumes) return std::nullopt;
    Series series = series_along({{kTime, pages / array.shape[outer - 1]}, {kDepth, array.shape[outer - 1]}});
    series.is_sideways = true;
    return series;
  }
  int64_t unnamed = 0;
  for (size_t axis = 0; axis < outer; ++axis) unnamed += is_unnamed(axis) && array.shape[axis] > 1 ? 1 : 0;
  const bool lacks_depth = options.volumes && array.axes.find('Z') >= outer;
  Axes axes;
  for (size_t axis = 0; axis < outer; ++axis) {
    const char letter = array.axes[axis];
    Axis role = letter == 'T' ? kTime : letter == 'C' || letter == 'S' ? kChannels : kDepth;
    if (!has_channels && may_be_channels(axis) && unnamed > (lacks_depth ? 1 : 0)) {
      role = kChannels;
      has_channels = true;
      --unnamed;
    }
    axes.emplace_back(role, array.shape[axis]);
  }
  if (options.volumes && unnamed > (lacks_depth ? 1 : 0)) {
    fail(
        "'{}' is an array of {} that does not say which of its axes are time, depth and channels. Name them when you "
        "save it, as in tifffile.imwrite(file, array, metadata={{'axes': 'ZCYX'}}).",
        facts.path.string(), to_string(array.shape));
  }
  return series_along(axes);
}

}  // namespace

Dialect dialect_of(std::string_view description) {
  if (description.starts_with("ImageJ=")) return Dialect::imagej;
  if (description.starts_with('{') && description.find("\"shape\"") != std::string_view::npos) return Dialect::tifffile;
  const bool has_root = description.find("<OME ") != std::string_view::npos ||
                        description.find(":OME ") != std::string_view::npos ||
                        description.find("<OME>") != std::string_view::npos;
  return has_root ? Dialect::ome : Dialect::plain;
}

Series series_along(const Axes& axes) {
  Series series;
  series.pages = {0};
  for (const auto& [role, count] :
       {std::pair{kTime, &series.times}, {kDepth, &series.slices}, {kChannels, &series.channels}}) {
    int64_t stride = 1;
    for (const auto& axis : axes) stride *= axis.second;
    for (const auto& [axis, size] : axes) {
      stride /= size;
      if (axis != role) continue;
      *count *= size;
      std::vector<int64_t> pages;
      for (const int64_t first : series.pages) {
        for (int64_t index = 0; index < size; ++index) pages.push_back(first + index * stride);
      }
      series.pages = std::move(pages);
    }
  }
  return series;
}

std::vector<Series> series_of(const TiffFacts& facts, const ReadOptions& options) {
  const Dialect dialect = dialect_of(facts.description);
  if (dialect == Dialect::imagej) return {imagej_series(facts, options)};
  if (dialect == Dialect::ome && !options.ignores_metadata) return ome_series(facts);
  if (dialect == Dialect::tifffile && !options.ignores_metadata) {
    if (const std::optional<Series> series = shaped_series(facts, options)) return {*series};
  }
  Series series = series_along({{kDepth, facts.pages}});
  // Aperio's microns per pixel.
  if (const std::optional<double> side = to_number<double>(value_after(facts.description, "|MPP = ")))
    series.place = spaced({*side, *side, 1}, "micrometer");
  return {series};
}

double claimed_pages(const TiffFacts& facts) {
  const Dialect dialect = dialect_of(facts.description);
  if (dialect == Dialect::imagej) return static_cast<double>(imagej_count(facts, "images"));
  if (dialect != Dialect::tifffile) return 1;
  const Shaped array(facts);
  double values = 1;
  for (const int64_t side : array.shape) values *= static_cast<double>(side);
  return array.truncated ? values / static_cast<double>(element_count(facts.page_shape)) : 1;
}

}  // namespace ortrain::data
