#include "models/lowering/lowering.h"

#include <algorithm>

#include "models/lowering/baked_sizes.h"
#include "models/lowering/idioms.h"
#include "models/lowering/operators/operators.h"
#include "ops/movement.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

std::vector<Shape> as_declared(const std::vector<Port>& ports, std::vector<Shape> shapes) {
  for (size_t i = 0; i < ports.size(); ++i) {
    for (size_t axis = 0; axis < shapes[i].size(); ++axis) {
      if (ports[i].declared[axis] != kFreeExtent) shapes[i][axis] = ports[i].declared[axis];
    }
  }
  return shapes;
}

void require_input_shapes(const std::vector<Port>& ports, const std::vector<Shape>& shapes) {
  if (shapes.size() != ports.size()) fail("the model has {} inputs, and is given {}", ports.size(), shapes.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    const Port& port = ports[i];
    if (shapes[i].size() != port.declared.size()) {
      fail("the model's input '{}' has {} axes, and is given {}", port.name, port.declared.size(), shapes[i].size());
    }
    if (element_count(shapes[i]) == 0) fail("the model's input '{}' is given an empty tensor", port.name);
    if (port.is_image() && port.declared.back() != kFreeExtent && port.declared.back() != shapes[i].back()) {
      fail("the model's input '{}' has {} channels, and is given {}", port.name, port.declared.back(),
           shapes[i].back());
    }
  }
}

// The primitives put the layer's name and their own in front of their complaints, and the caller says it better.
std::string without_layer(const std::string& message, const std::string& layer) {
  const std::string prefix = text("'{}'", layer);
  const size_t colon = message.find(": ", prefix.size());
  return message.starts_with(prefix) && colon != std::string::npos ? message.substr(colon + 2) : message;
}

ValueId logits_of(Graph& graph, ValueId probabilities, Head head) {
  return map(graph, {probabilities}, [&](Scalars p) {
    const Scalar logarithm = maximum(p[0], 1e-30).apply(Opcode::log);
    return head == Head::sigmoid ? logarithm - maximum(1 - p[0], 1e-7).apply(Opcode::log) : logarithm;
  });
}

}  // namespace

Lowering::Lowering(const ImportedModel& model, const std::vector<Shape>& input_shapes, Mode mode)
    : model_(model), mode_(mode) {
  require_input_shapes(model.inputs, input_shapes);
  const std::vector<Shape> declared = as_declared(model.inputs, input_shapes);
  if (declared != input_shapes) exported_ = std::make_unique<const Lowering>(model, declared, Mode{});
  add_inputs(input_shapes);
  add_initializers();
  for (const OnnxNode* node : model.nodes) lower(*node);
}

void Lowering::add_inputs(const std::vector<Shape>& shapes) {
  for (size_t i = 0; i < shapes.size(); ++i) {
    const Port& port = model_.inputs[i];
    const bool per_sample = !shapes[i].empty() && !shapes[0].empty() && shapes[i][0] == shapes[0][0];
    const ValueId id =
        graph().add_input(port.name, {shapes[i]}, per_sample ? 0 : kNoAxis, port.is_image() ? 1 : kNoAxis);
    bound_.inputs.push_back(id);
    define(port.name, graph_array(graph(), id, port.to_ours, model_.onnx.graph.inputs[i].type));
  }
}

void Lowering::add_initializers() {
  for (const auto& [name, tensor] : model_.onnx.graph.initializers) {
    const auto found = model_.roles.find(name);
    if (found == model_.roles.end() || !found->second.is_variable()) {
      values_[name] = known_array(tensor);
      continue;
    }
    const TensorRole& role = found->second;
    const ValueId id = graph().add_variable(name, {permuted(tensor.shape, role.order)}, role.group);
    values_[name] = graph_array(graph(), id, role.order, tensor.type);
    if (role.trains()) bound_.trainable.push_back(id);
    if (is_statistic(role.role) && !role.frozen) statistics_[id] = id;
  }
}

void Lowering::lower(const OnnxNode& node) try {
  graph().layer = node.label();
  Call call(*this, node);
  require_no_traced_count(call);
  follow_pool_indices(call);
  Arrays results = find_operator(node)->lower(call);
  for (const Array& result : results) pass_head_on(node, result);
  for (size_t i = 0; i < std::min(results.size(), node.outputs.size()); ++i) {
    if (!node.outputs[i].empty()) define(node.outputs[i], std::move(results[i]));
  }
} catch (const Error& error) {
  fail("node '{}' ({}): {}", node.label(), node.type, without_layer(error.what(), node.label()));
}

const HeadRecord* Lowering::find_head(ValueId id) const {
  if (heads_.contains(id)) return &heads_.at(id);
  return inherited_heads_.contains(id) ? &inherited_heads_.at(id) : nullptr;
}

// Probabilities stay probabilities when they are moved, cut, clipped or blended.
void Lowering::pass_head_on(const OnnxNode& node, const Array& result) {
  const bool cuts = node.is_any_of({"Slice", "Split", "Gather"});
  const bool joins = node.is_any_of({"Concat", "Mean"});
  const bool keeps = node.is_any_of({"Resize", "Upsample", "Clip", "Crop", "Pad", "AveragePool", "MaxPool", "Reshape",
                                     "Flatten", "DepthToSpace", "QuantizeLinear", "DequantizeLinear"});
  if (!(cuts || joins || keeps) || result.known || find_head(result.id) != nullptr) return;
  const Array& x = value(node.input(0));
  const HeadRecord* before = find_head(x.id);
  if (before == nullptr || before->head == Head::log_softmax) return;
  const auto has_same_head = [&](const std::string& name) {
    const HeadRecord* other = find_head(value(name).id);
    return other != nullptr && other->head == before->head;
  };
  if (joins && !std::ranges::all_of(node.inputs, has_same_head)) return;
  HeadRecord record{.head = before->head, .classes = before->classes};
  // Some of the classes, or those of several heads, no longer add up to 1: each stands alone.
  const bool has_classes_last = !x.order.empty() && x.shape[x.order.back()] == record.classes;
  const Shape& now = graph().shape(result.id);
  if ((cuts || joins) && has_classes_last && !now.empty() && now.back() != record.classes) record.head = Head::sigmoid;
  inherited_heads_[result.id] = record;
}

void Lowering::define(const std::string& name, Array array) {
  const Array* before = find_exported(name);
  if (before != nullptr && !array.known && before->rank() == array.rank()) {
    shape_changes_.push_back({before->shape, array.shape});
  }
  values_[name] = std::move(array);
}

const Array* Lowering::find(const std::string& name) const {
  const auto found = values_.find(name);
  return found == values_.end() ? nullptr : &found->second;
}

const Array* Lowering::find_exported(const std::string& name) const {
  return exported_ ? exported_->find(name) : nullptr;
}

const Array& Lowering::value(const std::string& name) const {
  const Array* array = find(name);
  if (sequences.contains(name)) fail("'{}' is a sequence, and a tensor is needed", name);
  if (array == nullptr) {
    fail("'{}' is a secondary output, such as a dropout's mask, and those are not supported", name);
  }
  return *array;
}

Array Lowering::output(const std::string& name) {
  if (pool_indices.contains(name)) fail("the output '{}' is a pool's indices, which serve only for unpooling", name);
  const auto found = model_.score_sources.find(name);
  if (found == model_.score_sources.end()) return value(name);
  const ScoreSource& source = found->second;
  const Array& scores = value(source.value);
  if (source.image.empty()) return scores;
  const Shape& image = value(source.image).shape;
  const auto size = image.begin() + source.first_image_axis;
  Shape shape = scores.shape;
  shape.insert(shape.erase(shape.begin() + source.list_axis), size, size + std::ssize(image) - 2);
  return reshaped(graph(), scores, shape);
}

Arrays Lowering::lower_branch(const OnnxGraph& branch) {
  for (const auto& [name, tensor] : branch.initializers) values_[name] = known_array(tensor);
  for (const OnnxNode& node : branch.nodes) lower(node);
  Arrays results;
  for (const OnnxPort& output : branch.outputs) results.push_back(value(output.name));
  return results;
}

ValueId Lowering::dropout_key() {
  if (bound_.dropout_key == kNoValue) bound_.dropout_key = graph().add_input(kDropoutKey, {{}, DType::i64});
  return bound_.dropout_key;
}

bool Lowering::may_move(const Array& statistic) const {
  return statistics_.contains(statistic.id) && bound_.graph.shape(statistic.id) == statistic.shape;
}

void Lowering::move_statistic(const Array& statistic, ValueId of_batch, float momentum) {
  ValueId& latest = statistics_.at(statistic.id);
  // In the shape of the batch's statistics, so that it fuses with the formulas around it.
  const ValueId moved = map(graph(), {reshape(graph(), latest, graph().shape(of_batch)), of_batch},
                            [&](Scalars x) { return x[0] * momentum + x[1] * (1.0 - momentum); });
  latest = reshape(graph(), moved, statistic.shape);
}

BoundOutput Lowering::bind_output(const Port& port) {
  graph().layer = port.name;
  Array array = this->output(port.name);
  if (array.rank() != std::ssize(port.to_ours)) fail("at this size the output '{}' has another rank", port.name);
  BoundOutput output{.name = port.name, .value = stored(graph(), array, port.to_ours)};
  const Shape shape = graph().shape(output.value);
  const Shape input = graph().shape(bound_.inputs.front());
  output.per_sample = !shape.empty() && !input.empty() && shape[0] == input[0];
  output.logits = output.value;

  const HeadRecord* found = find_head(array.id);
  if (found == nullptr) return output;
  const HeadRecord& record = *found;
  const bool along_last_axis = is_stored_as(array, port.to_ours) && !shape.empty() && record.classes == shape.back();
  if (record.head == Head::sigmoid || along_last_axis) {
    array.id = record.logits;
    output.head = record.head;
    output.logits = record.logits == kNoValue ? logits_of(graph(), output.value, record.head)
                                              : stored(graph(), array, port.to_ours);
  } else {
    output.has_stray_softmax = true;
  }
  return output;
}

BoundModel Lowering::finish() && {
  for (const Port& port : model_.outputs) bound_.outputs.push_back(bind_output(port));
  for (const auto& [variable, latest] : statistics_) {
    if (latest != variable) graph().assignments.push_back({variable, latest});
  }
  recognize_idioms(bound_, heads_);
  graph().layer.clear();
  return std::move(bound_);
}

bool Call::has(size_t slot) const { return node.has_input(slot) && input(slot).size() > 0; }

const Array& Call::input(size_t slot) const {
  if (!node.has_input(slot)) fail("its input {} is missing", slot + 1);
  return lowering.value(node.inputs[slot]);
}

Arrays Call::inputs() const {
  Arrays arrays{input(0)};
  for (size_t slot = 1; slot < node.inputs.size(); ++slot) arrays.push_back(input(slot));
  return arrays;
}

const Tensor& Call::known(size_t slot) const {
  if (!input(slot).known) {
    fail("its input '{}' depends on the data or the weights, and must follow from constants and shapes",
         node.inputs[slot]);
  }
  return *input(slot).known;
}

std::vector<int64_t> Call::integers(size_t slot) const {
  const Tensor& tensor = known(slot);
  if (tensor.dtype() != DType::i64) fail("its input '{}' must hold integers", node.inputs[slot]);
  return {tensor.integers().begin(), tensor.integers().end()};
}

std::vector<double> Call::reals(size_t slot) const {
  const Tensor& tensor = known(slot);
  std::vector<double> values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) values[i] = tensor.at(i);
  return values;
}

double Call::number(size_t slot) const {
  if (input(slot).size() != 1) fail("its input '{}' must hold one number", node.inputs[slot]);
  return known(slot).at(0);
}

std::vector<int64_t> Call::integers(size_t slot, const std::string& attribute) const {
  return has(slot) ? integers(slot) : node.integers(attribute);
}

std::vector<int> Call::axes(size_t slot, const std::string& attribute, int rank) const {
  std::vector<int> result;
  for (const int64_t index : integers(slot, attribute)) {
    if (index < -rank || index >= rank) fail("a tensor of {} axes has no axis {}", rank, index);
    const int axis = static_cast<int>(index < 0 ? index + rank : index);
    if (std::ranges::count(result, axis) > 0) fail("it names axis {} twice", axis);
    result.push_back(axis);
  }
  return result;
}

const Array* Call::exported_input(size_t slot) const { return lowering.find_exported(node.input(slot)); }

const Array* Call::exported_output() const {
  const Array* before = exported_input(0);
  if (before == nullptr || before->rank() != input(0).rank() || node.outputs.empty()) return nullptr;
  return lowering.find_exported(node.outputs.front());
}

bool Call::is_baked(size_t slot) const {
  if (exported_output() == nullptr || input(0).known) return false;
  if (!node.has_input(slot)) return true;
  const Array* before = exported_input(slot);
  return before != nullptr && before->known && *before->known == known(slot);
}

}  // namespace ortrain
