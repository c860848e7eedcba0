#include "training/feed/examples.h"

#include <algorithm>

#include "data/cases/folded_name.h"
#include "runtime/error.h"
#include "training/step/geometry.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

int64_t channels_of(const Port& port) { return port.example.size() < 2 ? 1 : port.channels(); }

data::ImageSet in_order_of(const std::vector<std::string>& names, const data::ImageSet& items, const fs::path& path) {
  if (!is_directory(path)) {
    if (items.size() == 1) return {names.size(), items.front()};
    if (items.size() == names.size()) return items;
    fail("'{}' holds {} samples, but the first input has {}. Give one for each, or one for all.", path.string(),
         items.size(), names.size());
  }
  std::map<std::string, const data::Item*> by_stem;
  for (const data::Item& item : items) by_stem[item.stem()] = &item;
  for (const data::Item& item : items) by_stem.try_emplace(data::folded_name(item.stem()), &item);
  data::ImageSet ordered;
  for (const std::string& name : names) {
    const std::string file = fs::path(name).filename();
    const std::string stem = fs::path(name).stem();
    auto found = by_stem.end();
    for (const std::string& key : {file, stem, data::folded_name(file), data::folded_name(stem)}) {
      if (found == by_stem.end()) found = by_stem.find(key);
    }
    if (found == by_stem.end()) fail("'{}' holds no file named like '{}'. Add one.", path.string(), name);
    ordered.push_back(*found->second);
  }
  return ordered;
}

FurtherInput open_further_input(const Model& model, size_t index, const fs::path& path,
                                const std::vector<std::string>& names, const ImageOptions& options) {
  const Port& port = model.inputs()[index];
  const Port& first = model.inputs().front();
  const Shape size = first.is_image() ? spatial_extent(first.example) : Shape{};
  if (model.input_shapes(1, size)[index] == model.input_shapes(2, size)[index]) {
    return {.shared = data::transposed(data::open_npy(path), port.to_ours)};
  }
  data::DatasetOptions settings{.input = layout_of(port), .target = layout_of(port), .masks = false};
  settings.preparation = {.channels = port.is_image() ? port.channels() : 0,
                          .resize = port.is_image() ? options.resize : Shape{},
                          .replace_nan = options.replace_nan};
  // As a data set of its own it is cached, split and augmented exactly as the first input is.
  const data::ImageSet items = in_order_of(names, data::open_images(path, settings.input), path);
  return {.samples = data::Dataset(items, items, settings)};
}

}  // namespace

std::pair<Examples, Examples> Examples::split(double fraction, uint64_t seed) const {
  const auto [training, validation] = pairs.split(fraction, seed);
  std::pair<Examples, Examples> parts{{training, further}, {validation, further}};
  for (size_t i = 0; i < further.size(); ++i) {
    if (!further[i].samples) continue;
    std::tie(parts.first.further[i].samples, parts.second.further[i].samples) =
        further[i].samples->split(fraction, seed);
  }
  return parts;
}

data::Layout layout_of(const Port& port) {
  return {.rank = static_cast<int>(port.example.size()), .permutation = port.to_ours, .channels = channels_of(port)};
}

data::Preparation preparation_for(const Model& model, const ImageOptions& options) {
  const Port& input = model.inputs().front();
  if (!options.resize.empty() && std::ssize(options.resize) != input.spatial_rank()) {
    fail("--resize {} has {} axes, but the model's input has {}.", to_string(options.resize), options.resize.size(),
         input.spatial_rank());
  }
  return {.channels = input.is_image() ? input.channels() : 0,
          .mean = options.mean,
          .std = options.std,
          .resize = options.resize,
          .replace_nan = options.replace_nan};
}

std::vector<FurtherInput> open_further_inputs(const Model& model, const NamedPaths& paths,
                                              const std::vector<std::string>& names, const ImageOptions& options) {
  const std::vector<Port>& ports = model.inputs();
  for (const auto& [name, path] : paths) {
    if (std::ranges::count(ports.begin() + 1, ports.end(), name, &Port::name) == 0) {
      fail("the model has no further input '{}'. `ortrain inspect` lists its inputs.", name);
    }
  }
  std::vector<FurtherInput> further;
  for (size_t i = 1; i < ports.size(); ++i) {
    const auto path = paths.find(ports[i].name);
    if (path == paths.end()) fail("the model has a further input '{0}'. Give it by --input '{0}=PATH'.", ports[i].name);
    further.push_back(open_further_input(model, i, path->second, names, options));
  }
  return further;
}

std::vector<std::string> channel_names(const data::Dataset& data) {
  const int channels = static_cast<int>(data.options().target.channels);
  const data::ClassMap classes = data.class_map().value_or(data::ClassMap::plain(channels));
  if (channels == 1) return {classes.name_of(1)};
  std::vector<std::string> names;
  for (int c = 0; c < channels; ++c)
    names.push_back(c < std::ssize(classes.classes) ? classes.name_of(c) : text("class {}", c));
  return names;
}

}  // namespace ortrain
