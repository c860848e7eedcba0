#include "models/unet.h"

#include <numeric>

#include "models/onnx/onnx_file.h"
#include "models/repair/repairs.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

constexpr int64_t kOpset = 17;
constexpr int kMaxDepth = 8;
constexpr int64_t kMaxChannels = 16384;
constexpr int64_t kMaxParameters = 2'000'000'000;
constexpr int64_t kNormalizationGroups = 8;

using Attributes = std::map<std::string, Attribute>;

struct Features {
  std::string name;
  int64_t channels = 0;
};

class UNetBuilder {
 public:
  explicit UNetBuilder(const UNetOptions& options) : options_(options) {}

  OnnxGraph build() && {
    graph_.inputs = {port("input", options_.channels, "")};
    const Features features = level({"input", options_.channels}, 0);
    const Features logits = convolution("head", features, options_.classes, spatial(1), true);
    if (options_.probabilities && options_.classes == 1) node("Sigmoid", "sigmoid", {logits.name});
    if (options_.probabilities && options_.classes > 1)
      node("Softmax", "softmax", {logits.name}, {{"axis", int64_t{1}}});
    graph_.nodes.back().outputs = {"output"};
    graph_.outputs = {port("output", options_.classes, options_.padded ? "" : "output_")};
    return std::move(graph_);
  }

 private:
  // Down, through the levels below, and up again.
  Features level(const Features& input, int depth) {
    const int64_t width = options_.filters << depth;
    const Shape kernel = options_.kernels.empty() ? spatial(3) : options_.kernels.at(depth);
    Features skip = block(text("down{}", depth), input, width, kernel);
    if (depth == options_.depth) return skip;
    const Shape strides = options_.strides.empty() ? spatial(2) : options_.strides.at(depth);
    const std::string pooled =
        node("MaxPool", text("pool{}", depth), {skip.name}, {{"kernel_shape", strides}, {"strides", strides}});
    const std::string name = text("up{}", depth);
    const Features raised = upsampled(name + ".upsample", level({pooled, width}, depth + 1), width, strides);
    if (!options_.padded) skip.name = cropped(name + ".crop", skip.name, depth);
    if (options_.attention) skip.name = gated(name + ".gate", skip, raised);
    const std::string joined = node("Concat", name + ".concat", {skip.name, raised.name}, {{"axis", int64_t{1}}});
    return block(name, {joined, skip.channels + raised.channels}, width, kernel);
  }

  Features block(const std::string& name, Features x, int64_t width, const Shape& kernel) {
    for (const int layer : {1, 2}) {
      // A normalisation takes out whatever bias comes before it, except that a group's channels can differ.
      const bool bias = options_.normalization == UNetOptions::Normalization::none ||
                        options_.normalization == UNetOptions::Normalization::group;
      x = convolution(text("{}.conv{}", name, layer), x, width, kernel, bias);
      x.name = node("Relu", text("{}.relu{}", name, layer), {normalized(text("{}.norm{}", name, layer), x)});
    }
    if (options_.dropout > 0) {
      x.name =
          node("Dropout", name + ".dropout", {x.name, constant(name + ".rate", Tensor::filled({}, options_.dropout))});
    }
    return x;
  }

  Features convolution(const std::string& name, const Features& x, int64_t width, const Shape& size, bool bias) {
    std::vector<std::string> inputs{x.name, parameter(name + ".weight", filter_shape(width, x.channels, size))};
    if (bias) inputs.push_back(parameter(name + ".bias", {width}));
    Shape pads(2 * size.size());
    for (size_t i = 0; options_.padded && i < pads.size(); ++i) pads[i] = size[i % size.size()] / 2;
    return {node("Conv", name, inputs, {{"kernel_shape", size}, {"pads", pads}}), width};
  }

  std::string normalized(const std::string& name, const Features& x) {
    const auto vector = [&](const char* suffix) { return parameter(name + suffix, {x.channels}); };
    switch (options_.normalization) {
      case UNetOptions::Normalization::none:
        return x.name;
      case UNetOptions::Normalization::batch:
        return node("BatchNormalization", name,
                    {x.name, vector(".weight"), vector(".bias"), vector(".running_mean"), vector(".running_var")});
      case UNetOptions::Normalization::instance:
        return node("InstanceNormalization", name, {x.name, vector(".weight"), vector(".bias")});
      case UNetOptions::Normalization::group:
        break;
    }
    return group_normalized(name, x);
  }

  // As PyTorch writes it, since few runtimes have ONNX's own GroupNormalization.
  std::string group_normalized(const std::string& name, const Features& x) {
    const int64_t groups = std::gcd(x.channels, kNormalizationGroups);
    const std::string grouped = node("Reshape", name + ".group", {x.name, integers(name + ".groups", {0, groups, -1})});
    const std::string unit = node(
        "InstanceNormalization", name,
        {grouped, constant(name + ".ones", Tensor::filled({groups}, 1)), constant(name + ".zeros", Tensor({groups}))});
    const std::string image = node("Reshape", name + ".ungroup", {unit, node("Shape", name + ".shape", {x.name})});
    Shape per_channel = spatial(1);
    per_channel.insert(per_channel.begin(), x.channels);
    const std::string scaled = node("Mul", name + ".scale", {image, parameter(name + ".weight", per_channel)});
    return node("Add", name + ".shift", {scaled, parameter(name + ".bias", per_channel)});
  }

  Features upsampled(const std::string& name, const Features& x, int64_t width, const Shape& strides) {
    if (options_.upsampling == UNetOptions::Upsampling::transposed) {
      const std::vector<std::string> inputs{x.name,
                                            parameter(name + ".weight", filter_shape(x.channels, width, strides)),
                                            parameter(name + ".bias", {width})};
      return {node("ConvTranspose", name, inputs, {{"kernel_shape", strides}, {"strides", strides}}), width};
    }
    std::vector<float> scales = {1, 1};
    scales.insert(scales.end(), strides.begin(), strides.end());
    const std::string mode = options_.upsampling == UNetOptions::Upsampling::nearest ? "nearest" : "linear";
    return {node("Resize", name, {x.name, "", constant(name + ".scales", Tensor({std::ssize(scales)}, scales))},
                 {{"mode", mode}}),
            x.channels};
  }

  // The path below loses 2 pixels a side in each block, and they count double on the way up.
  std::string cropped(const std::string& name, const std::string& skip, int depth) {
    int64_t margin = 4;
    for (int below = options_.depth - 1; below > depth; --below) margin = 2 * (margin + 4);
    return node("Slice", name,
                {skip, integers(name + ".starts", spatial(margin)), integers(name + ".ends", spatial(-margin)),
                 integers(name + ".axes", positions(2, options_.dimensions))});
  }

  // An additive attention gate: the decoder's features say how much of each pixel of the skip passes.
  std::string gated(const std::string& name, const Features& skip, const Features& gate) {
    const int64_t width = std::max<int64_t>(skip.channels / 2, 1);
    const std::string from_skip = convolution(name + ".skip", skip, width, spatial(1), false).name;
    const std::string sum =
        node("Add", name + ".sum", {from_skip, convolution(name + ".decoder", gate, width, spatial(1), true).name});
    const Features score =
        convolution(name + ".score", {node("Relu", name + ".relu", {sum}), width}, 1, spatial(1), true);
    return node("Mul", name, {skip.name, node("Sigmoid", name + ".sigmoid", {score.name})});
  }

  std::string node(const std::string& type, const std::string& name, std::vector<std::string> inputs,
                   Attributes attributes = {}) {
    graph_.nodes.push_back({type, name, std::move(inputs), {name + ".out"}, std::move(attributes)});
    return graph_.nodes.back().outputs.front();
  }

  std::string constant(const std::string& name, Tensor value, ElementType type = ElementType::float32) {
    return node("Constant", name, {}, {{"value", onnx_tensor(std::move(value), type)}});
  }

  std::string integers(const std::string& name, const Shape& values) {
    return constant(name, *integer_array(values).known, ElementType::int64);
  }

  // Its values come later, by its role.
  std::string parameter(const std::string& name, const Shape& shape) {
    parameters_ += element_count(shape);
    if (parameters_ > kMaxParameters)
      fail("that U-Net has over {} parameters: use fewer filters or less depth", kMaxParameters);
    graph_.initializers[name] = {.shape = shape};
    return name;
  }

  OnnxPort port(const std::string& name, int64_t channels, const std::string& prefix) const {
    OnnxPort result{.name = name, .has_shape = true, .shape = {-1, channels}, .symbols = {"batch", ""}};
    constexpr const char* kAxes[] = {"depth", "height", "width"};
    for (int axis = 3 - options_.dimensions; axis < 3; ++axis) {
      result.shape.push_back(-1);
      result.symbols.push_back(prefix + kAxes[axis]);
    }
    return result;
  }

  Shape spatial(int64_t value) const { return Shape(options_.dimensions, value); }

  static Shape filter_shape(int64_t first, int64_t second, Shape shape) {
    shape.insert(shape.begin(), {first, second});
    return shape;
  }

  const UNetOptions& options_;
  OnnxGraph graph_;
  int64_t parameters_ = 0;
};

void require_between(const char* what, int64_t value, int64_t least, int64_t most) {
  if (value < least || value > most) fail("a U-Net's {} must be {} to {}, not {}", what, least, most, value);
}

}  // namespace

int64_t write_unet(const std::filesystem::path& file, const UNetOptions& options) {
  require_between("channels", options.channels, 1, kMaxChannels);
  require_between("classes", options.classes, 1, kMaxChannels);
  require_between("filters", options.filters, 1, kMaxChannels);
  require_between("depth", options.depth, 0, kMaxDepth);
  require_between("dimensions", options.dimensions, 1, 3);
  if (!(options.dropout >= 0 && options.dropout < 1)) {
    fail("a U-Net's dropout must be at least 0 and below 1, not {}", options.dropout);
  }

  OnnxModel model{.graph = UNetBuilder(options).build(), .opset = kOpset, .producer = "ortrain"};
  for (auto& [name, tensor] : model.graph.initializers) tensor = onnx_tensor(Tensor(tensor.shape));
  const Roles roles = find_roles(model.graph, nodes_needed_for(model.graph, {"output"}));
  reinitialize(model.graph, roles, options.seed);
  write_onnx(file, model);
  int64_t parameters = 0;
  for (const auto& [name, role] : roles)
    parameters += role.trains() ? model.graph.initializers.at(name).elements->size() : 0;
  return parameters;
}

}  // namespace ortrain
