#include "training/feed/examples.h"

#include <algorithm>

#include "models/imported_model.h"
#include "runtime/error.h"
#include "training/step/geometry.h"

namespace ortrain {
namespace {

int64_t channels_of(const Port& port) { return port.example.size() < 2 ? 1 : port.channels(); }

}  // namespace

BoundOutput first_output_of(const Model& model) {
  std::vector<Shape> shapes;
  for (const Port& port : model.inputs()) shapes.push_back(port.example);
  return model.bind(shapes).outputs.front();
}

data::Layout layout_of(const Port& port) {
  return {.rank = static_cast<int>(port.example.size()), .permutation = port.to_ours, .channels = channels_of(port)};
}

data::Layout layout_for(const Model& model, const ImageOptions& options) {
  data::Layout layout = layout_of(model.inputs().front());
  layout.axes = data::parse_axis_order(options.axes);
  layout.bands = data::parse_bands(options.bands);
  layout.has_prepared_tensors = options.prepared == true;
  layout.ignores_metadata = options.ignore_metadata;
  return layout;
}

data::Preparation preparation_for(const Model& model, const ImageOptions& options) {
  const Port& input = model.inputs().front();
  if (!options.resize.empty() && std::ssize(options.resize) != input.spatial_rank()) {
    fail("--resize {} has {} axes, but the model's input has {}.", to_string(options.resize), options.resize.size(),
         input.spatial_rank());
  }
  const float raw_full_scale = model.imported().raw_full_scale;
  const bool stays_raw = raw_full_scale > 0 && options.normalize.empty() && options.mean.empty() && options.std.empty();
  // That changes no value of an array, so nobody need say whether it is prepared.
  const bool arrays_are_ready = stays_raw && !options.prepared && options.spacing.empty();
  return {.channels = input.is_image() ? input.channels() : 0,
          .mean = options.mean,
          .std = options.std,
          .resize = options.resize,
          .replace_nan = options.replace_nan,
          .normalisation = data::Normalisation::parse(stays_raw ? "stored" : options.normalize),
          .spacing = options.spacing,
          .prepared = arrays_are_ready ? true : options.prepared,
          .model_full_scale = stays_raw ? raw_full_scale : 0};
}

FurtherInputs find_further_inputs(const Model& model, const NamedPaths& paths, const ImageOptions& options) {
  const std::vector<Port>& ports = model.inputs();
  for (const auto& [name, path] : paths) {
    if (std::ranges::count(ports.begin() + 1, ports.end(), name, &Port::name) == 0) {
      fail("the model has no further input '{}'. `ortrain inspect` lists its inputs.", name);
    }
  }
  const Shape size = ports.front().is_image() ? spatial_extent(ports.front().example) : Shape{};
  FurtherInputs further;
  for (size_t i = 1; i < ports.size(); ++i) {
    const auto path = paths.find(ports[i].name);
    if (path == paths.end()) fail("the model has a further input '{0}'. Give it by --input '{0}=PATH'.", ports[i].name);
    if (model.input_shapes(1, size)[i] == model.input_shapes(2, size)[i]) {
      further.shared.push_back(data::transposed(data::open_npy(path->second), ports[i].to_ours));
    } else {
      further.shared.emplace_back();
      further.files.push_back({path->second, layout_of(ports[i])});
      further.files.back().layout.axes = data::parse_axis_order(options.axes);
      further.files.back().layout.ignores_metadata = options.ignore_metadata;
    }
  }
  return further;
}

PlainInputs::PlainInputs(const Model& model, const data::ImageSet& items, const NamedPaths& further,
                         const ImageOptions& options)
    : preparation_(preparation_for(model, options)), further_(find_further_inputs(model, further, options)) {
  for (const auto& [path, layout] : further_.files) further_items_.push_back(data::matching(items, path, layout));
}

data::Sample PlainInputs::sample(int64_t index, const data::Image& source) const {
  data::Sample sample{.input = data::prepare(source, preparation_)};
  for (size_t i = 0; i < further_items_.size(); ++i) {
    sample.further.push_back(data::prepare_further(further_items_[i][index].open(), further_.files[i].layout.channels,
                                                   source.stored.extent(), sample.input.extent(),
                                                   preparation_.replace_nan));
  }
  return sample;
}

std::vector<std::string> channel_names(const data::Dataset& data) {
  const int channels = static_cast<int>(data.options().target.channels);
  const data::ClassMap classes = data.class_map().value_or(data::ClassMap::plain(channels));
  if (channels == 1) return {classes.name_of(1)};
  std::vector<std::string> names;
  for (int c = 0; c < channels; ++c)
    names.push_back(data.task() == data::Task::labels ? text("label {}", c)
                    : c < std::ssize(classes.classes) ? classes.name_of(c)
                                                      : text("class {}", c));
  return names;
}

}  // namespace ortrain
