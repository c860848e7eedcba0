#include "models/summary.h"

#include <algorithm>
#include <set>
#include <utility>

#include "models/lowering/lowering.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// Large enough that the receptive field of a usual network does not reach the edges.
constexpr int64_t kProbeExtent = 4096;
// For models that compute an index for every pixel at import.
constexpr int64_t kShortProbeExtent = 256;
// The field depends on where a pixel lies in the grids of the pools, so this many neighbours are tried.
constexpr int64_t kProbePixels = 32;

Graph pruned(BoundModel bound) {
  for (const BoundOutput& output : bound.outputs) bound.graph.outputs.push_back({output.name, output.value});
  remove_dead_nodes(bound.graph);
  return std::move(bound.graph);
}

// Asks each op, from the last to the first, what it reads.
Region region_needed(const Graph& graph, ValueId source, ValueId result, const Region& region) {
  std::map<ValueId, Region> needed{{result, region}};
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const Signature signature = graph.signature(*node);
    const Domain domain = node->op->domain(signature);
    for (int output = 0; output < std::ssize(node->outputs); ++output) {
      if (!needed.contains(node->outputs[output])) continue;
      const Region part = part_writing(signature, domain, output, needed.at(node->outputs[output]));
      for (int input = 0; input < std::ssize(node->inputs); ++input) {
        const Region read = node->op->reads(signature, domain, input, part);
        if (is_empty(read)) continue;
        const auto [entry, is_new] = needed.emplace(node->inputs[input], read);
        if (!is_new) entry->second = bounding_box(entry->second, read);
      }
    }
  }
  return needed.contains(source) ? needed.at(source) : Region(graph.shape(source).size());
}

Shape receptive_field(const Model& model, const std::vector<SizeRule>& rules) {
  if (!model.outputs().front().is_image()) return {};
  const auto lists_pixels = [](const OnnxNode* node) { return node->is_any_of({"ScatterND", "GatherND"}); };
  const int64_t extent = std::ranges::any_of(model.imported().nodes, lists_pixels) ? kShortProbeExtent : kProbeExtent;
  Shape size;
  for (const SizeRule& rule : rules) {
    size.push_back(rule.step == 0 ? rule.least : rule.least + round_up(extent, rule.step));
  }
  if (!model.output_size(size)) return {};
  const BoundModel bound = model.bind(model.input_shapes(model.inputs().front().example[0], size));
  const ValueId output = bound.outputs.front().value;
  Shape field(size.size(), 0);
  for (int64_t offset = 0; offset < kProbePixels && field != size; ++offset) {
    Region pixel = whole(bound.graph.shape(output));
    for (size_t axis = 1; axis <= size.size(); ++axis) {
      const int64_t position = std::min(pixel[axis].end / 2 + offset, pixel[axis].end - 1);
      pixel[axis] = {position, position + 1};
    }
    const Region seen = region_needed(bound.graph, bound.inputs.front(), output, pixel);
    for (size_t axis = 0; axis < size.size(); ++axis) field[axis] = std::max(field[axis], seen[axis + 1].size());
  }
  for (size_t axis = 0; axis < size.size(); ++axis) {
    if (field[axis] == size[axis]) field[axis] = kFreeExtent;
  }
  return field;
}

// The trained tensors that the node reads, directly or through nodes that only work on weights.
void collect_parameters(const ImportedModel& model, const Wiring& wiring, const std::set<const OnnxNode*>& layers,
                        const OnnxNode& node, std::set<std::string>& seen, int64_t& count) {
  std::vector<const OnnxNode*> pending{&node};
  while (!pending.empty()) {
    const OnnxNode* next = pending.back();
    pending.pop_back();
    for (size_t slot = 0; slot < next->inputs.size(); ++slot) {
      const std::string& name = next->inputs[slot];
      if (!reads_elements(*next, slot) || !seen.insert(name).second) continue;
      const auto role = model.roles.find(name);
      if (role != model.roles.end() && role->second.is_parameter()) {
        count += element_count(model.onnx.graph.initializers.at(name).shape);
      }
      const OnnxNode* producer = wiring.producer(name);
      if (producer != nullptr && !layers.contains(producer)) pending.push_back(producer);
    }
  }
}

std::vector<LayerSummary> summarize_layers(const ImportedModel& model, const Lowering& lowering) {
  const Wiring wiring(model.onnx.graph);
  std::set<std::string> activations;
  for (const Port& input : model.inputs) activations.insert(input.name);
  std::set<const OnnxNode*> layers;
  std::set<std::string> seen;
  std::vector<LayerSummary> summaries;
  for (const OnnxNode* node : model.nodes) {
    const Array* output = lowering.find(node->outputs.front());
    const bool reads_activation =
        std::ranges::any_of(node->inputs, [&](const std::string& name) { return activations.contains(name); });
    if (reads_activation && lowering.sequences.contains(node->outputs.front()))
      activations.insert(node->outputs.front());
    if (output == nullptr || output->known || (!reads_activation && node->subgraphs().empty())) continue;
    activations.insert(node->outputs.begin(), node->outputs.end());
    layers.insert(node);
    summaries.push_back({node->label(), node->type, output->shape});
    collect_parameters(model, wiring, layers, *node, seen, summaries.back().parameters);
  }
  return summaries;
}

PortSummary summarize_port(const Port& port, const Shape& shape, Head head) {
  const std::string spatial = std::string("DHW").substr(3 - port.spatial_rank());
  std::string layout;
  if (port.is_image()) layout = port.layout == Layout::channels_first ? "NC" + spatial : "N" + spatial + "C";
  constexpr const char* kHeads[] = {"", "sigmoid", "softmax", "log-softmax"};
  return {port.name, layout, permuted(port.declared, port.to_users()), permuted(shape, port.to_users()),
          kHeads[static_cast<int>(head)]};
}

void add_tensors(const ImportedModel& model, Summary& summary) {
  for (const auto& [name, role] : model.roles) {
    const Shape& shape = model.onnx.graph.initializers.at(name).shape;
    summary.tensors.push_back({name, shape, role.trains(), role.reason + (role.frozen ? ", frozen" : "")});
    if (role.is_parameter()) summary.parameters += element_count(shape);
    if (role.trains()) summary.trainable_parameters += element_count(shape);
  }
}

void add_arithmetic(const Graph& graph, Summary& summary) {
  std::map<std::string, double> by_layer;
  for (const Node& node : graph.nodes) {
    const double flops = node.op->flops(graph.signature(node));
    by_layer[node.layer] += flops;
    summary.flops += flops;
  }
  for (LayerSummary& layer : summary.layers) layer.flops = std::exchange(by_layer[layer.name], 0);
}

// The given batch, unless the model was exported at another and takes only that.
int64_t workable_batch(const Model& model, int64_t batch) {
  const Port& input = model.inputs().front();
  if (input.declared.empty() || input.declared[0] == kFreeExtent || input.declared[0] == batch) return batch;
  try {
    const Lowering lowering(model.imported(), model.input_shapes(batch, input.example_size()), {});
  } catch (const Error&) {
    return input.declared[0];
  }
  return batch;
}

}  // namespace

Summary summarize(const Model& model, int64_t batch, const Shape& size) {
  const ImportedModel& imported = model.imported();
  const int64_t samples = workable_batch(model, batch);
  const std::vector<Shape> shapes =
      model.input_shapes(samples, size.empty() ? model.inputs().front().example_size() : size);
  Lowering lowering(imported, shapes, {});
  Summary summary{.producer = imported.onnx.producer,
                  .opset = imported.onnx.opset,
                  .layers = summarize_layers(imported, lowering),
                  .size_rules = model.size_rules(),
                  .notes = model.notes()};
  if (samples != batch) {
    summary.notes.push_back(
        text("The model does not take a batch of {}. It was exported with {}, which is shown here: use --batch {}.",
             batch, samples, samples));
  }
  if (!imported.onnx.producer_version.empty()) summary.producer += " " + imported.onnx.producer_version;
  BoundModel bound = std::move(lowering).finish();
  for (size_t i = 0; i < shapes.size(); ++i)
    summary.inputs.push_back(summarize_port(model.inputs()[i], shapes[i], Head::none));
  for (size_t i = 0; i < bound.outputs.size(); ++i) {
    const BoundOutput& output = bound.outputs[i];
    summary.outputs.push_back(summarize_port(model.outputs()[i], bound.graph.shape(output.value), output.head));
  }
  add_tensors(imported, summary);
  add_arithmetic(pruned(std::move(bound)), summary);
  summary.receptive_field = receptive_field(model, summary.size_rules);
  return summary;
}

bool has_image_wide_statistics(const Model& model) {
  const std::vector<SizeRule> rules = model.size_rules();
  if (rules.empty() || std::ranges::count(rules, 0, &SizeRule::step) > 0) return false;
  return std::ranges::count(receptive_field(model, rules), kFreeExtent) > 0;
}

}  // namespace ortrain
