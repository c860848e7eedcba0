#include "models/repair/ends.h"

#include <algorithm>
#include <cmath>

namespace ortrain {
namespace {

// No factor or offset for pixels from 0 to 1 comes near this, and those for bytes, such as 58.4 or 255, are above it.
constexpr double kLeastRawLevel = 32;
// Likewise between those for bytes and those for deeper pixels, such as 1023, 10000 or 65535.
constexpr double kLeastDeepLevel = 300;

bool only_moves_pixels(const OnnxNode& node) {
  return node.is_any_of({"Identity", "Cast", "CastLike", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice",
                         "Split", "Gather", "Concat", "Pad", "Resize", "Upsample"});
}

// What the node divides the pixels by, or shifts them by. It reads them in `slot`.
double level_of(const OnnxNode& node, size_t slot, const Lowering& example) {
  const auto inverse = [](double factor) { return factor > 0 ? 1 / factor : 0; };
  if (node.type == "ImageScaler") return inverse(std::abs(node.real("scale", 1)));
  if (!node.is_any_of({"Add", "Sub", "Mul", "Div"}) || slot > (node.type == "Div" ? 0 : 1)) return 0;
  const Array* other = example.find(node.input(1 - slot));
  if (other == nullptr || !other->known) return 0;
  double largest = 0;
  for (int64_t i = 0; i < other->size(); ++i) largest = std::max(largest, std::abs(other->known->at(i)));
  return node.type == "Mul" ? inverse(largest) : largest;
}

// That of the first node that computes with the pixels. Noise does not count. Our exporters make it from the dropout of
// ones, which they get by comparing a tensor with itself.
double first_level(const ImportedModel& model, const Lowering& example) {
  std::unordered_set<std::string> pixels{model.inputs.front().name};
  std::unordered_set<std::string> noise;
  for (const OnnxNode* node : model.nodes) {
    const auto reads = [&](const std::unordered_set<std::string>& values) {
      return std::ranges::any_of(node->inputs, [&](const std::string& input) { return values.contains(input); });
    };
    if ((node->type == "Equal" && node->input(0) == node->input(1)) || (reads(noise) && !reads(pixels))) {
      noise.insert(node->outputs.begin(), node->outputs.end());
      continue;
    }
    for (size_t slot = 0; slot < node->inputs.size(); ++slot) {
      if (!reads_elements(*node, slot) || !pixels.contains(node->inputs[slot])) continue;
      if (!only_moves_pixels(*node) && node->type != "Dropout" && !reads(noise)) return level_of(*node, slot, example);
      pixels.insert(node->outputs.begin(), node->outputs.end());
    }
  }
  return 0;
}

// The node that made the value, not counting those of the given types. Null for an input.
const OnnxNode* maker_of(const Wiring& wiring, const std::string& value,
                         std::initializer_list<std::string_view> skipped) {
  const OnnxNode* node = wiring.producer(value);
  while (node != nullptr && node->is_any_of(skipped)) node = wiring.producer(node->input(0));
  return node;
}

// Fills in the image of which the source's value lists the pixels, if there is one.
bool find_listed_image(const Wiring& wiring, const Lowering& example, int image_rank, ScoreSource& source) {
  const Array* list = example.find(source.value);
  if (list == nullptr || list->rank() != 3 || image_rank < 4) return false;
  for (const OnnxNode* node = wiring.producer(source.value);
       node != nullptr &&
       node->is_any_of({"Identity", "Cast", "Clip", "Transpose", "Reshape", "Softmax", "LogSoftmax", "Sigmoid"});
       node = wiring.producer(node->input(0))) {
    const Array& image = example.value(node->input(0));
    if (image.rank() != image_rank || image.known || image.shape[0] != list->shape[0]) continue;
    // Convolutions leave the channels innermost in memory.
    const bool channels_first = image.order.back() == 1 || (image.shape[1] == 1 && image.shape.back() != 1);
    const int64_t pixels = image.size() / image.shape[0] / (channels_first ? image.shape[1] : image.shape.back());
    if (pixels == 1 || (list->shape[1] != pixels && list->shape[2] != pixels)) return false;
    source.image = node->input(0);
    source.first_image_axis = channels_first ? 2 : 1;
    source.list_axis = list->shape[1] == pixels ? 1 : 2;
    return true;
  }
  return false;
}

}  // namespace

float find_raw_full_scale(const ImportedModel& model, const Lowering& example) {
  const ElementType type = model.onnx.graph.inputs.front().type;
  if (!model.inputs.front().is_image() || type == ElementType::boolean) return 0;
  if (stored_size(type) == 1) return UINT8_MAX;
  const double level = first_level(model, example);
  if (level >= kLeastRawLevel) return level < kLeastDeepLevel ? UINT8_MAX : UINT16_MAX;
  if (is_floating(type)) return 0;
  return stored_size(type) == 2 ? UINT16_MAX : UINT8_MAX;
}

std::optional<ScoreSource> find_score_source(const ImportedModel& model, const Lowering& example,
                                             const std::string& output) {
  const Port& input = model.inputs.front();
  const auto convolves = [](const OnnxNode* node) { return node->type == "Conv"; };
  if (!input.is_image() || std::ranges::none_of(model.nodes, convolves)) return std::nullopt;
  const int rank = static_cast<int>(input.example.size());
  const Wiring wiring(model.onnx.graph);
  ScoreSource source{.value = output};
  const OnnxNode* last = maker_of(wiring, output, {"Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape"});
  if (last == nullptr || last->type != "ArgMax") {
    return find_listed_image(wiring, example, rank, source) ? std::optional(source) : std::nullopt;
  }
  source.value = last->input(0);
  const Array& scores = example.value(source.value);
  const int axis = scores.axis(last->integer("axis", 0));
  const bool has_classes = find_listed_image(wiring, example, rank, source)
                               ? axis == 3 - source.list_axis
                               : scores.rank() == rank && axis == scores.order.back();
  return has_classes ? std::optional(source) : std::nullopt;
}

}  // namespace ortrain
