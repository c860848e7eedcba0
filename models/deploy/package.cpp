// Versions 0.4 and 0.5 of the description.
#include "models/deploy/package.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <utility>

#include "models/deploy/archive.h"
#include "models/onnx/onnx_file.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;
using Numbers = std::vector<double>;

constexpr int64_t kMostDescriptionBytes = kMiB;

// A letter for each axis of a tensor, with 'b' for the batch and 'c' for the channels.
class Axes {
 public:
  explicit Axes(const YAML::Node& tensor) {
    const YAML::Node axes = tensor["axes"];
    if (axes.IsScalar()) letters_ = axes.as<std::string>();
    for (const char letter : letters_) ids_.emplace_back(1, letter);
    for (const YAML::Node& axis : axes) {
      const auto type = axis["type"].as<std::string>();
      ids_.push_back(axis["id"].as<std::string>(type == "space" ? "x" : type));
      letters_ += type == "batch" ? 'b' : type == "channel" ? 'c' : ids_.back().size() == 1 ? ids_.back().front() : '?';
    }
  }

  const std::string& letters() const { return letters_; }
  std::string spatial() const { return without(letters_, "bc"); }

  // Of those that a step names; all if it names none.
  std::string named_by(const YAML::Node& names) const {
    if (!names || names.IsNull()) return letters_;
    if (names.IsScalar() && std::ranges::count(ids_, names.as<std::string>()) == 0) return names.as<std::string>();
    std::string result;
    for (const std::string& name :
         names.IsScalar() ? std::vector{names.as<std::string>()} : names.as<std::vector<std::string>>()) {
      const auto found = std::ranges::find(ids_, name);
      result += found == ids_.end() ? '?' : letters_[found - ids_.begin()];
    }
    return result;
  }

  static std::string without(std::string letters, std::string_view unwanted) {
    std::erase_if(letters, [&](char letter) { return unwanted.find(letter) != std::string_view::npos; });
    return letters;
  }

 private:
  std::string letters_;
  std::vector<std::string> ids_;
};

struct Step {
  std::string name;
  YAML::Node settings;

  explicit Step(const YAML::Node& step)
      : name(step[step["id"] ? "id" : "name"].as<std::string>()),
        settings(step["kwargs"] ? step["kwargs"] : YAML::Node(YAML::NodeType::Map)) {}

  bool has(const char* key) const { return settings[key] && !settings[key].IsNull(); }
  double number(const char* key, double otherwise) const { return has(key) ? settings[key].as<double>() : otherwise; }
  Numbers numbers(const char* key, double otherwise) const {
    return has(key) && settings[key].IsSequence() && settings[key].size() > 0 ? settings[key].as<Numbers>()
                                                                              : Numbers{number(key, otherwise)};
  }
  // Whether it does nothing to floats.
  bool keeps_floats() const {
    return name == "ensure_dtype" && settings["dtype"].as<std::string>().starts_with("float");
  }

  [[noreturn]] void refuse(std::string_view why = "") const {
    fail("ortrain cannot do the package's step '{}'{}. Take the ONNX file out of it, and do that step yourself.", name,
         why);
  }
};

std::string listed(const Numbers& numbers) {
  std::string list;
  for (const double number : numbers) list += text("{}{}", list.empty() ? "" : ",", static_cast<float>(number + 0.0));
  return list;
}

// Any chain of steps is folded into one --normalize, followed by (value - mean) / deviation.
class Preprocessing {
 public:
  Preprocessing(Axes axes, int64_t channels) : axes_(std::move(axes)), channels_(channels) {}

  void add(const Step& step, bool is_first) {
    const auto mode = step.settings["mode"].as<std::string>(step.has("mean") ? "fixed" : "per_sample");
    if (step.keeps_floats() || (step.name == "ensure_dtype" && is_first)) return;
    if (mode == "per_dataset" || (step.has("reference_tensor"))) step.refuse(", which needs other images");
    if (step.has("axis") && axes_.named_by(step.settings["axis"]) != "c") step.refuse(" along that axis");
    if (step.name == "scale_linear") return follow_by(step, step.numbers("gain", 1), step.numbers("offset", 0));
    if (step.name == "fixed_zero_mean_unit_variance" || (step.name == "zero_mean_unit_variance" && mode == "fixed")) {
      Numbers negated = step.numbers("mean", 0);
      Numbers inverted = step.numbers("std", 1);
      for (double& mean : negated) mean = -mean;
      for (double& deviation : inverted) deviation = 1 / deviation;
      follow_by(step, {1}, negated);
      return follow_by(step, inverted, {0});
    }
    if (step.name == "zero_mean_unit_variance") return by_image(step, "zscore");
    if (step.name == "scale_range")
      return by_image(step,
                      text("percentile={}:{}", step.number("min_percentile", 0), step.number("max_percentile", 100)));
    if (step.name != "clip") step.refuse();
    clip(step);
  }

  std::string options() const {
    std::string lines = text("normalize={}\n", normalisation_);
    if (std::ranges::any_of(mean_, [](double mean) { return mean != 0; })) lines += text("mean={}\n", listed(mean_));
    if (std::ranges::any_of(deviation_, [](double one) { return one != 1; }))
      lines += text("std={}\n", listed(deviation_));
    return lines + (axes_.spatial() == "xy" || axes_.spatial() == "xyz" ? "axes=xyz\n" : "");
  }

 private:
  void follow_by(const Step& step, const Numbers& gains, const Numbers& offsets) {
    const size_t count = std::max({gains.size(), offsets.size(), mean_.size()});
    mean_.resize(count, mean_.front());
    deviation_.resize(count, deviation_.front());
    for (size_t c = 0; c < count; ++c) {
      deviation_[c] /= gains[c % gains.size()];
      mean_[c] -= offsets[c % offsets.size()] * deviation_[c];
      if (!(deviation_[c] > 0) || !std::isfinite(mean_[c])) step.refuse(" with those numbers");
    }
  }

  // Such a step undoes all linear ones before it.
  void by_image(const Step& step, std::string normalisation) {
    const std::string over = Axes::without(axes_.named_by(step.settings["axes"]), channels_ == 1 ? "bc" : "b");
    if (!std::ranges::is_permutation(over, axes_.spatial()))
      step.refuse(" over other axes than those of one channel's pixels");
    if (normalisation_ != "stored") step.refuse(" after another such");
    normalisation_ = std::move(normalisation);
    mean_ = {0};
    deviation_ = {1};
  }

  void clip(const Step& step) {
    const double least = step.number("min", NAN);
    const double most = step.number("max", NAN);
    if (normalisation_ != "stored" || mean_.size() > 1 || !(least < most)) step.refuse(" at that place");
    normalisation_ =
        text("window={}:{}", listed({least * deviation_[0] + mean_[0]}), listed({most * deviation_[0] + mean_[0]}));
    deviation_ = {1 / (most - least)};
    mean_ = {-least * deviation_[0]};
  }

  Axes axes_;
  int64_t channels_;
  std::string normalisation_ = "stored";  // A package's steps begin from the values as the file has them.
  Numbers mean_ = {0};
  Numbers deviation_ = {1};
};

// The output keeps its name, and what had it gets another.
void append(OnnxGraph& graph, OnnxNode node) {
  const std::string output = graph.outputs.front().name;
  const std::string before = text("ortrain/package/{}", graph.nodes.size());
  for (OnnxNode& earlier : graph.nodes) {
    std::ranges::replace(earlier.inputs, output, before);
    std::ranges::replace(earlier.outputs, output, before);
  }
  node.inputs.insert(node.inputs.begin(), before);
  node.outputs = {output};
  graph.nodes.push_back(std::move(node));
}

void add_postprocessing(OnnxModel& model, const YAML::Node& tensor) {
  const Axes axes(tensor);
  const auto append_number = [&](const char* type, double value) {
    const std::string name = text("ortrain/package/number{}", model.graph.nodes.size());
    model.graph.nodes.push_back({.type = "Constant", .outputs = {name}});
    model.graph.nodes.back().attributes["value"] = onnx_tensor(Tensor::filled({}, value));
    append(model.graph, {.type = type, .inputs = {name}});
  };
  for (const YAML::Node& entry : tensor["postprocessing"]) {
    const Step step(entry);
    if (step.name == "sigmoid") {
      append(model.graph, {.type = "Sigmoid"});
    } else if (step.name == "softmax" && model.opset >= 13 &&
               (!step.has("axis") || axes.named_by(step.settings["axis"]) == "c")) {
      append(model.graph, {.type = "Softmax"});
      model.graph.nodes.back().attributes["axis"] = static_cast<int64_t>(axes.letters().find('c'));
    } else if (step.name == "scale_linear" && step.numbers("gain", 1).size() + step.numbers("offset", 0).size() == 2) {
      append_number("Mul", step.numbers("gain", 1).front());
      append_number("Add", step.numbers("offset", 0).front());
    } else if (!step.keeps_floats()) {
      step.refuse();
    }
  }
}

OnnxModel weights_of(const fs::path& file, bool is_zipped, const YAML::Node& all) {
  if (!all || !all["onnx"]) fail("the package has no ONNX weights. Add them with `bioimageio add-weights`.");
  const fs::path source = fs::path(all["onnx"]["source"].as<std::string>()).lexically_normal();
  if (is_zipped) {
    if (const std::optional<std::string> bytes = read_member(file, source, kMaxEmbeddedBytes))
      return parse_onnx(*bytes);
  } else if (std::error_code error; source.is_relative() && *source.begin() != ".." && !source.empty() &&
                                    fs::exists(file.parent_path() / source, error)) {
    return read_onnx(file.parent_path() / source);
  }
  fail(
      "the package's weights '{}' are not inside it, and ortrain downloads nothing. Make it whole with `bioimageio "
      "package`.",
      source.string());
}

OnnxModel model_of(const fs::path& file, bool is_zipped, const YAML::Node& description) {
  OnnxModel model = weights_of(file, is_zipped, description["weights"]);
  if (description["inputs"].size() != 1 || model.graph.inputs.size() != 1 || model.graph.outputs.empty())
    fail("the package has several inputs, and ortrain reads those with one. Take the ONNX file out of it.");
  const YAML::Node input = description["inputs"][0];
  const Axes axes(input);
  const size_t channel_axis = axes.letters().find('c');
  const Shape& declared = model.graph.inputs.front().shape;
  Preprocessing preprocessing(axes, channel_axis < declared.size() ? declared[channel_axis] : 0);
  bool is_first = true;
  for (const YAML::Node& step : input["preprocessing"]) preprocessing.add(Step(step), std::exchange(is_first, false));
  model.metadata[kPreparationKey] = preprocessing.options();
  add_postprocessing(model, description["outputs"][0]);
  return model;
}

}  // namespace

std::optional<OnnxModel> read_package(const fs::path& file) {
  std::error_code error;
  if (!fs::is_regular_file(file, error)) return std::nullopt;
  const bool is_zipped = file.extension() != ".yaml";
  std::optional<std::string> description;
  if (!is_zipped && fs::file_size(file) > kMostDescriptionBytes) fail("it is over the limit of 1 MiB.");
  if (!is_zipped) description = (std::ostringstream() << std::ifstream(file).rdbuf()).str();
  for (const char* name : {"bioimageio.yaml", "rdf.yaml"}) {
    if (!description) description = read_member(file, name, kMostDescriptionBytes);
  }
  if (!description) return std::nullopt;
  try {
    return model_of(file, is_zipped, YAML::Load(*description));
  } catch (const YAML::Exception& problem) {
    fail("it is not a BioImage.IO model's description ({}). Check it with `bioimageio validate-format`.",
         problem.what());
  }
}

}  // namespace ortrain
