// OME's description of a TIFF, read and written.
#include <algorithm>
#include <cmath>
#include <pugixml.hpp>

#include "data/formats/encoders.h"
#include "data/formats/tiff_axes.h"
#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

constexpr int64_t kMostXmlBytes = 256 << 20;
constexpr int64_t kNoPage = -1;

using Nodes = std::vector<pugi::xml_node>;

// Whatever the prefix of their namespace.
Nodes children(pugi::xml_node parent, std::string_view name) {
  Nodes found;
  for (const pugi::xml_node child : parent.children()) {
    const std::string_view full = child.name();
    if (full.substr(full.find(':') + 1) == name) found.push_back(child);
  }
  return found;
}

pugi::xml_node child(pugi::xml_node parent, std::string_view name) {
  const Nodes found = children(parent, name);
  return found.empty() ? pugi::xml_node() : found.front();
}

WorldPlace place_of(pugi::xml_node pixels) {
  if (!pixels.attribute("PhysicalSizeX")) return {};
  const auto unit_along = [&](char letter) {
    return unit_named(pixels.attribute(text("PhysicalSize{}Unit", letter).c_str()).as_string("µm"));
  };
  WorldPlace place{.frame = WorldPlace::Frame::spacing, .unit = unit_along('X')};
  for (int along = 0; along < 3; ++along) {
    const char letter = "XYZ"[along];
    const double side = pixels.attribute(text("PhysicalSize{}", letter).c_str()).as_double(NAN);
    const double factor = place.unit.empty() ? 1 : millimetres_in(unit_along(letter)) / millimetres_in(place.unit);
    if (side * factor > 0 && std::isfinite(side)) place.file_affine.steps[along][along] = side * factor;
  }
  return place;
}

class OmeReader {
 public:
  explicit OmeReader(const TiffFacts& facts) : facts_(facts) {
    if (std::ssize(facts.description) > kMostXmlBytes)
      fail_damaged(facts.path, "its OME-XML is over the limit of 256 MiB");
    const pugi::xml_parse_result parsed = document_.load_buffer(facts.description.data(), facts.description.size(),
                                                                pugi::parse_default, pugi::encoding_utf8);
    if (!parsed) fail_damaged(facts.path, text("its OME-XML cannot be read ({})", parsed.description()));
    root_ = child(document_, "OME");
  }

  std::vector<Series> read() {
    std::vector<Series> all;
    for (const pugi::xml_node image : children(root_, "Image")) {
      const std::optional<Series> series = read_image(child(image, "Pixels"));
      if (series && (all.empty() || !is_extra(image))) all.push_back(*series);
    }
    if (all.empty()) fail_spread();
    return all;
  }

 private:
  // What slide scanners add.
  static bool is_extra(pugi::xml_node image) {
    const std::string name = lower_case(image.attribute("Name").value());
    return name == "macro" || name == "label" || name == "thumbnail" || name == "overview" ||
           name.ends_with("macro image") || name.ends_with("label image") || name.ends_with("thumbnail image");
  }

  [[noreturn]] void fail_spread() const {
    fail(
        "'{}' is one part of an OME-TIFF whose planes or axes are in other files. Make one file of them with "
        "bfconvert.",
        facts_.path.string());
  }

  // Files get renamed, so the identifier counts before the name.
  bool is_here(pugi::xml_node data) const {
    const pugi::xml_node file = child(data, "UUID");
    if (!file || std::string_view(file.child_value()) == root_.attribute("UUID").value()) return true;
    return facts_.path.filename() == file.attribute("FileName").value();
  }

  int64_t count_of(pugi::xml_node node, const char* name, int64_t least, int64_t otherwise) const {
    const int64_t count = node.attribute(name).as_llong(otherwise);
    if (count < least || count > kMostTiffPages)
      fail_damaged(facts_.path, text("its OME-XML has {} = {}", name, count));
    return count;
  }

  // Absent if all of the image is in other files.
  std::optional<Series> read_image(pugi::xml_node pixels) {
    Nodes blocks = children(pixels, "TiffData");
    const auto here = std::ranges::count_if(blocks, [&](pugi::xml_node data) { return is_here(data); });
    if (here == 0 && !blocks.empty()) return std::nullopt;
    if (here < std::ssize(blocks)) fail_spread();
    const std::string order = pixels.attribute("DimensionOrder").as_string("XYCZT");
    if (!order.starts_with("XY") || !std::ranges::is_permutation(order, std::string_view("XYCZT")))
      fail_damaged(facts_.path, text("its OME-XML has the order of axes '{}'", order));

    const int64_t samples = count_of(child(pixels, "Channel"), "SamplesPerPixel", 1, facts_.page_shape[3]);
    std::vector<std::pair<Axis, int64_t>> axes;
    double planes = 1;
    for (const char letter : {order[4], order[3], order[2]}) {
      const int64_t size = count_of(pixels, text("Size{}", letter).c_str(), 1, 1);
      axes.emplace_back(letter == 'T'   ? kTime
                        : letter == 'Z' ? kDepth
                                        : kChannels,
                        letter == 'C' ? ceil_div(size, samples) : size);
      planes *= static_cast<double>(axes.back().second);
    }
    if (planes > static_cast<double>(facts_.pages - planes_so_far_))
      fail_damaged(facts_.path, text("its OME-XML claims {} planes, but it has {} pages", planes, facts_.pages));

    std::vector<int64_t> page_of(static_cast<size_t>(planes), kNoPage);
    if (blocks.empty()) blocks.emplace_back();
    for (const pugi::xml_node data : blocks) {
      int64_t plane = 0;
      for (size_t i = 0; i < axes.size(); ++i) {
        const int64_t first = count_of(data, text("First{}", order[4 - i]).c_str(), 0, 0);
        plane = plane * axes[i].second + first / (axes[i].first == kChannels && first >= axes[i].second ? samples : 1);
      }
      const int64_t page = count_of(data, "IFD", 0, data ? 0 : planes_so_far_);
      const int64_t count = count_of(data, "PlaneCount", 0, data.attribute("IFD") ? 1 : facts_.pages);
      for (int64_t i = 0; i < count && page + i < facts_.pages && plane + i < std::ssize(page_of); ++i) {
        if (page_of[plane + i] != kNoPage) fail_damaged(facts_.path, "its OME-XML gives a plane two pages");
        page_of[plane + i] = page + i;
      }
    }
    if (std::ranges::count(page_of, kNoPage) > 0) fail_damaged(facts_.path, "some planes of its OME-XML have no page");
    planes_so_far_ += std::ssize(page_of);
    Series series = series_along(axes);
    for (int64_t& page : series.pages) page = page_of[page];
    series.place = place_of(pixels);
    return series;
  }

  const TiffFacts& facts_;
  pugi::xml_document document_;
  pugi::xml_node root_;
  int64_t planes_so_far_ = 0;
};

}  // namespace

std::vector<Series> ome_series(const TiffFacts& facts) { return OmeReader(facts).read(); }

std::string ome_xml(const Picture& picture, int64_t samples) {
  const Shape& shape = picture.shape;
  const int64_t slices = shape[0] / picture.frames;
  std::string sizes;
  if (const WorldPlace* place = picture.placement.get(); place != nullptr && place->frame != WorldPlace::Frame::none) {
    // TIFF's text is ASCII. Microns, which need no name, are the one unit that has no such symbol.
    const std::string symbol = place->unit == "angstrom" ? "&#197;" : symbol_of(place->unit);
    const std::string_view unnamed = place->frame == WorldPlace::Frame::patient ? "mm" : "reference frame";
    for (int along = 0; along < (slices > 1 ? 3 : 2); ++along) {
      sizes += text(R"( PhysicalSize{}="{}")", "XYZ"[along], place->affine().spacing()[along]);
      if (place->unit != "micrometer")
        sizes += text(R"( PhysicalSize{}Unit="{}")", "XYZ"[along], symbol.empty() ? unnamed : symbol);
    }
  }
  std::string channels;
  for (int64_t c = 0; c < shape[3] / samples; ++c)
    channels += text(R"(<Channel ID="Channel:0:{}" SamplesPerPixel="{}"/>)", c, samples);
  return text(R"(<?xml version="1.0" encoding="UTF-8"?>)"
              R"(<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" Creator="ortrain">)"
              R"(<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="{}" Interleaved="{}" )"
              R"(SizeX="{}" SizeY="{}" SizeC="{}" SizeZ="{}" SizeT="{}"{}>{}<TiffData IFD="0" PlaneCount="{}"/>)"
              R"(</Pixels></Image></OME>)",
              picture.type.is_integer() ? text("uint{}", 8 * picture.type.bytes) : "float", samples > 1, shape[2],
              shape[1], shape[3], slices, picture.frames, sizes, channels, shape[0] * shape[3] / samples);
}

}  // namespace ortrain::data
