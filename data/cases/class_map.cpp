#include "data/cases/class_map.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/words.h"

namespace ortrain::data {
namespace {

constexpr std::string_view kVersion = "v1";

Range parse_range(std::string_view words) {
  const size_t dash = words.find('-', 1);
  const Label first = parse_label(words.substr(0, dash));
  const Label last = dash == std::string_view::npos ? first : parse_label(words.substr(dash + 1));
  if (last < first) fail("the range '{}' in --classes runs backwards. Give the smaller value first.", words);
  return {first, last + 1};
}

ClassMap::Class parse_class(std::string_view entry) {
  ClassMap::Class result;
  if (const size_t equals = entry.find('='); equals != std::string_view::npos) {
    result.name = entry.substr(0, equals);
    entry.remove_prefix(equals + 1);
  }
  if (entry.empty() || result.name.find(';') != std::string::npos) {
    fail(
        "each entry of --classes needs a mask value, and names cannot hold ';'. Write it as in 0,127,255 or "
        "sky=0,land=1.");
  }
  for (const std::string& part : split_at('+', entry)) {
    if (part == "*") result.takes_the_rest = true;
    if (part != "*") result.labels.push_back(parse_range(part));
  }
  return result;
}

std::string format_labels(const ClassMap::Class& entry) {
  std::string result;
  for (Range range : entry.labels) {
    result += "+" + format_label(range.begin) + (range.size() > 1 ? "-" + format_label(range.end - 1) : "");
  }
  return (result + (entry.takes_the_rest ? "+*" : "")).substr(1);
}

void require_disjoint(const ClassMap& map) {
  std::vector<Range> ranges;
  for (const ClassMap::Class& entry : map.classes)
    ranges.insert(ranges.end(), entry.labels.begin(), entry.labels.end());
  std::ranges::sort(ranges, {}, &Range::begin);
  const auto overlap = std::ranges::adjacent_find(ranges, [](Range a, Range b) { return b.begin < a.end; });
  if (overlap != ranges.end())
    fail("--classes names the value {} twice. Give each once.", format_label(overlap[1].begin));
  if (std::ranges::count(map.classes, true, &ClassMap::Class::takes_the_rest) > 1)
    fail("--classes can have only one '*'.");
}

}  // namespace

Label label_of(Colour colour) {
  if (colour[0] == colour[1] && colour[1] == colour[2]) return colour[0];
  return kFirstColour + (colour[0] << 16 | colour[1] << 8 | colour[2]);
}

Colour colour_of(Label label) {
  const auto part = [&](int shift) { return static_cast<uint8_t>(label >= kFirstColour ? label >> shift : label); };
  return {part(16), part(8), part(0)};
}

std::string format_label(Label label) {
  return label >= kFirstColour ? text("#{:06x}", label - kFirstColour) : std::to_string(label);
}

Label parse_label(std::string_view label) {
  if (label.size() == 7 && label.front() == '#') {
    uint32_t rgb = 0;
    if (std::from_chars(label.data() + 1, label.data() + 7, rgb, 16).ptr == label.data() + 7) {
      return label_of(colour_of(kFirstColour + rgb));
    }
  }
  const std::optional<Label> number = to_number<Label>(label);
  if (number && *number > -kFirstColour && *number < kFirstColour) return *number;
  fail("'{}' is not a mask value. Give a whole number such as 255, or a colour such as #00ff00.", label);
}

int64_t distance(Label a, Label b) {
  if (a < kFirstColour && b < kFirstColour) return std::abs(a - b);
  int most = 0;
  for (int c = 0; c < 3; ++c) most = std::max(most, std::abs(colour_of(a)[c] - colour_of(b)[c]));
  return most;
}

int ClassMap::class_of(Label label) const {
  if (std::ranges::count(ignored, label) > 0) return kIgnored;
  int rest = kUnknown;
  std::pair<int64_t, int> closest = {INT64_MAX, kUnknown};
  for (int index = 0; index < classes.size(); ++index) {
    if (classes[index].takes_the_rest) rest = index;
    for (Range range : classes[index].labels) {
      if (label >= range.begin && label < range.end) return index;
      if (nearest) closest = std::min(closest, {distance(label, std::clamp(label, range.begin, range.end - 1)), index});
    }
  }
  if (rest != kUnknown || !nearest) return rest;
  for (Label other : ignored) closest = std::min(closest, {distance(label, other), kIgnored});
  return closest.second;
}

Label ClassMap::label_for(int index) const {
  if (!classes.at(index).labels.empty()) return classes[index].labels.front().begin;
  // A class of all the other values takes one that is free.
  for (const Label label : {index == 0 ? 0 : 255, index}) {
    if (class_of(label) == index) return label;
  }
  Label label = 0;
  while (label < UINT16_MAX && class_of(label) != index) ++label;
  return label;
}

std::string ClassMap::name_of(int index) const {
  if (!classes.at(index).name.empty()) return classes[index].name;
  if (classes.size() == 2) return index == 0 ? "background" : "foreground";
  return text("class {}", index);
}

ClassMap ClassMap::by_colours() const {
  ClassMap result{.classes = classes, .nearest = nearest, .palette_colours = true};
  std::vector<std::vector<Range>> colours(classes.size());
  for (const auto& [label, colour] : palette) {
    const int index = class_of(label);
    if (index >= 0) colours[index].push_back({colour, colour + 1});
    if (index == kIgnored) result.ignored.push_back(colour);
  }
  for (size_t index = 0; index < classes.size(); ++index) {
    if (!colours[index].empty()) result.classes[index].labels = colours[index];
  }
  for (const Label label : ignored) {
    const bool is_free = result.class_of(label) == kUnknown;
    if (label >= kFirstColour || (is_free && !palette.contains(label))) result.ignored.push_back(label);
  }
  return result;
}

std::string ClassMap::describe(size_t most) const {
  std::vector<std::string> parts;
  for (int index = 0; index < classes.size(); ++index)
    parts.push_back(format_labels(classes[index]) + " -> " + name_of(index));
  for (Label label : ignored) parts.push_back(format_label(label) + " ignored");
  return listing(parts, most) + (nearest ? " (other values go to the closest)" : "");
}

std::string ClassMap::serialise() const {
  std::vector<std::string> entries;
  for (const Class& entry : classes)
    entries.push_back((entry.name.empty() ? "" : entry.name + "=") + format_labels(entry));
  std::vector<std::string> labels;
  for (Label label : ignored) labels.push_back(format_label(label));
  std::vector<std::string> colours;
  for (const auto& [label, colour] : palette) colours.push_back(text("{}={}", label, format_label(colour)));
  return text("{};{};{};{};{};{}", kVersion, listing(entries, SIZE_MAX), listing(labels, SIZE_MAX),
              nearest ? "nearest" : "exact", palette_colours ? "colours" : "indices", listing(colours, SIZE_MAX));
}

ClassMap ClassMap::deserialise(std::string_view stored) {
  const std::vector<std::string> parts = split_at(';', stored);
  if (parts.size() < 5 || parts.size() > 6 || parts[0] != kVersion) {
    fail(
        "the class map in the model's metadata is damaged, or from a newer version of ortrain. Give --classes, or "
        "update.");
  }
  ClassMap map = parse(parts[1]);
  for (const std::string& label : split_at(',', parts[2])) map.ignored.push_back(parse_label(label));
  map.nearest = parts[3] == "nearest";
  map.palette_colours = parts[4] == "colours";
  for (const std::string& entry : split_at(',', parts.size() > 5 ? parts[5] : "")) {
    const size_t equals = entry.find('=');
    map.palette[parse_label(entry.substr(0, equals))] = parse_label(entry.substr(equals + 1));
  }
  return map;
}

ClassMap ClassMap::parse(std::string_view list) {
  ClassMap map;
  for (const std::string& entry : split_at(',', list)) map.classes.push_back(parse_class(entry));
  if (map.classes.size() < 2)
    fail("--classes lists the mask value of each class, so at least two, as in 0,255 or 0,1,2.");
  require_disjoint(map);
  map.palette_colours = list.find('#') != std::string_view::npos;
  return map;
}

ClassMap ClassMap::plain(int64_t channels) {
  if (channels == 1) return parse("0,255");
  ClassMap map;
  for (Label label = 0; label < channels; ++label) map.classes.push_back({.labels = {{label, label + 1}}});
  return map;
}

Colour class_colour(int index) {
  // After black, Okabe and Ito's colours, which colour-blind people can tell apart.
  constexpr Colour kFirst[] = {{0, 0, 0},      {230, 159, 0}, {86, 180, 233}, {0, 158, 115},
                               {240, 228, 66}, {0, 114, 178}, {213, 94, 0},   {204, 121, 167}};
  if (index < std::size(kFirst)) return kFirst[index];
  const auto part = [&](int step) { return static_cast<uint8_t>(48 + index * step % 199); };
  return {part(67), part(151), static_cast<uint8_t>(48 + index * 101 % 197)};
}

}  // namespace ortrain::data
