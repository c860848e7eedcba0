#include "training/feed/examples.h"

#include <charconv>

#include "data/cases/folded_name.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMeanKey = "ortrain.mean";
constexpr const char* kStdKey = "ortrain.std";
constexpr const char* kClassesKey = "ortrain.classes";
constexpr const char* kLossKey = "ortrain.loss";

std::string remembered(const Engine& engine, const char* key) {
  const auto found = engine.metadata().find(key);
  return found == engine.metadata().end() ? "" : found->second;
}

std::vector<float> remembered_numbers(const Engine& engine, const char* key) {
  const std::string list = remembered(engine, key);
  std::vector<float> numbers;
  for (size_t begin = 0; begin < list.size();) {
    const size_t end = std::min(list.find(',', begin), list.size());
    if (std::from_chars(list.data() + begin, list.data() + end, numbers.emplace_back()).ptr != list.data() + end) {
      fail("the model's metadata '{}' is not a list of numbers. Give --mean and --std yourself.", key);
    }
    begin = end + 1;
  }
  return numbers;
}

std::string joined(const std::vector<float>& numbers) {
  std::string list;
  for (const float number : numbers) list += text("{}{}", list.empty() ? "" : ",", number);
  return list;
}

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

data::Preparation preparation_for(const Engine& engine, const ImageOptions& options) {
  const Port& input = engine.model().inputs().front();
  if (!options.resize.empty() && std::ssize(options.resize) != input.spatial_rank()) {
    fail("--resize {} has {} axes, but the model's input has {}.", to_string(options.resize), options.resize.size(),
         input.spatial_rank());
  }
  return {.channels = input.is_image() ? input.channels() : 0,
          .mean = options.mean.empty() ? remembered_numbers(engine, kMeanKey) : options.mean,
          .std = options.std.empty() ? remembered_numbers(engine, kStdKey) : options.std,
          .resize = options.resize,
          .replace_nan = options.replace_nan};
}

data::DatasetOptions dataset_options(const Engine& engine, const DataOptions& options, const Loss& loss) {
  // With --classes even mse and l1 learn from masks, and the model remembers that.
  const bool learnt_masks_so = !remembered_loss(engine).wants_classes() && !has_learnt_values(engine);
  const bool masks = loss.wants_classes() || !options.classes.empty() || learnt_masks_so;
  if (!masks && !options.ignore_label.empty()) {
    fail("--ignore-label is for masks, and the loss {} takes its targets as numbers. Leave it out, or give --classes.",
         to_string(loss.terms));
  }
  data::DatasetOptions settings{.input = layout_of(engine.model().inputs().front()),
                                .target = layout_of(engine.model().outputs().front()),
                                .preparation = preparation_for(engine, options.images),
                                .masks = masks,
                                .classes = options.classes,
                                .ignore_label = options.ignore_label,
                                .skip_unpaired = options.skip_unpaired};
  if (options.classes.empty()) settings.class_map = remembered_classes(engine);
  if (options.cache_bytes) settings.cache_bytes = *options.cache_bytes;
  return settings;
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

Examples open_examples(Engine& engine, const fs::path& images, const fs::path& targets, const NamedPaths& further,
                       const data::DatasetOptions& options) {
  Examples examples{.pairs = data::Dataset(images, targets, options)};
  for (const std::string& warning : examples.pairs.warnings()) engine.observer().warn(warning);
  std::vector<std::string> names;
  for (int64_t i = 0; i < examples.pairs.size(); ++i) names.push_back(examples.pairs.name(i));
  examples.further =
      open_further_inputs(engine.model(), further, names,
                          {.resize = options.preparation.resize, .replace_nan = options.preparation.replace_nan});
  return examples;
}

void tell_classes(Engine& engine, const data::Dataset& data) {
  if (data.class_map()) engine.observer().note(text("masks: {}", data.class_map()->describe()));
}

void remember_data(Engine& engine, const data::Dataset& data, const Loss& loss) {
  const data::Preparation& preparation = data.options().preparation;
  Metadata& metadata = engine.metadata();
  if (!preparation.mean.empty()) metadata[kMeanKey] = joined(preparation.mean);
  if (!preparation.std.empty()) metadata[kStdKey] = joined(preparation.std);
  if (data.class_map()) metadata[kClassesKey] = data.class_map()->serialise();
  // Empty and not absent, since saving keeps what the model came with.
  if (!data.options().masks && metadata.contains(kClassesKey)) metadata[kClassesKey] = "";
  metadata[kLossKey] = to_string(loss.terms);
}

std::optional<data::ClassMap> remembered_classes(const Engine& engine) {
  const std::string stored = remembered(engine, kClassesKey);
  return stored.empty() ? std::nullopt : std::optional(data::ClassMap::deserialise(stored));
}

Loss remembered_loss(const Engine& engine) {
  const std::string stored = remembered(engine, kLossKey);
  return stored.empty() ? Loss{} : Loss{.terms = parse_loss(stored)};
}

bool has_learnt_values(const Engine& engine) {
  return !remembered_loss(engine).wants_classes() && remembered(engine, kClassesKey).empty();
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
