// One walk over a model's nodes, at one size, that turns them into primitives.
#pragma once

#include <unordered_map>

#include "models/imported_model.h"

namespace ortrain {

// A value that is a Sigmoid or Softmax of `logits`, which has the same order in memory.
struct HeadRecord {
  Head head = Head::none;
  ValueId logits = kNoValue;  // None if the probabilities have been resized, clipped or cut since.
  int64_t classes = 0;        // If these lie side by side in memory.
};

// One activation's shape in the model as it was exported, and at the size that is being lowered.
struct ShapeChange {
  Shape exported;
  Shape now;
};

// A value that follows from a MaxPool's indices. Float32 cannot hold those, so its array has only the right shape, and
// unpooling finds the maxima again.
struct PoolIndices {
  enum class Kind { in_tensor, start_of_plane, in_plane };
  const OnnxNode* pool = nullptr;
  Kind kind = Kind::in_tensor;
};

class Lowering {
 public:
  // Shapes are in our layout. Throws an Error that names the node at fault.
  Lowering(const ImportedModel& model, const std::vector<Shape>& input_shapes, Mode mode);

  Graph& graph() { return bound_.graph; }
  Mode mode() const { return mode_; }
  int64_t opset() const { return model_.onnx.opset; }
  const std::vector<const OnnxNode*>& nodes() const { return model_.nodes; }
  // Throws an Error if nothing has computed it.
  const Array& value(const std::string& name) const;
  // What stands for an output of the model: see ScoreSource.
  Array output(const std::string& name);
  const Array* find(const std::string& name) const;
  const Array* find_exported(const std::string& name) const;
  // In the order of the nodes. Empty at the sizes that the model declares.
  const std::vector<ShapeChange>& shape_changes() const { return shape_changes_; }

  // Lowers a branch of an If, and gives its outputs.
  Arrays lower_branch(const OnnxGraph& branch);
  ValueId dropout_key();
  uint64_t next_dropout_salt() { return ++dropout_layers_; }
  // Whether the array is a moving statistic that is not frozen.
  bool may_move(const Array& statistic) const;
  void move_statistic(const Array& statistic, ValueId of_batch, float momentum);
  void record_head(ValueId result, HeadRecord record) { heads_[result] = record; }

  // Brings the outputs into the layouts of the model's ports.
  BoundModel finish() &&;

  // By the names of ONNX values.
  std::unordered_map<std::string, Arrays> sequences;
  std::unordered_map<std::string, PoolIndices> pool_indices;

 private:
  void add_inputs(const std::vector<Shape>& shapes);
  void add_initializers();
  void lower(const OnnxNode& node);
  void define(const std::string& name, Array array);
  const HeadRecord* find_head(ValueId id) const;
  void pass_head_on(const OnnxNode& node, const Array& result);
  BoundOutput bind_output(const Port& port);

  const ImportedModel& model_;
  Mode mode_;
  // The same model at the sizes that it declares, if those differ. Constants that stand for sizes are adapted by it.
  std::unique_ptr<const Lowering> exported_;
  BoundModel bound_;
  std::unordered_map<std::string, Array> values_;
  std::vector<ShapeChange> shape_changes_;
  std::map<ValueId, HeadRecord> heads_;
  std::map<ValueId, HeadRecord> inherited_heads_;  // Those without logits.
  std::map<ValueId, ValueId> statistics_;          // Each that may move, with its latest value.
  uint64_t dropout_layers_ = 0;
};

// What an operator's lowering sees of its node.
class Call {
 public:
  Call(Lowering& lowering, const OnnxNode& node) : lowering(lowering), graph(lowering.graph()), node(node) {}

  Lowering& lowering;
  Graph& graph;
  const OnnxNode& node;

  // An empty constant counts as left out.
  bool has(size_t slot) const;
  const Array& input(size_t slot) const;
  Arrays inputs() const;
  // These throw an Error unless the input follows from constants and shapes.
  const Tensor& known(size_t slot) const;
  std::vector<int64_t> integers(size_t slot) const;
  std::vector<double> reals(size_t slot) const;
  double number(size_t slot) const;
  // For what older opsets have as an attribute and newer ones as an input. Empty if it is neither.
  std::vector<int64_t> integers(size_t slot, const std::string& attribute) const;
  // The same as distinct axes of a tensor of the given rank.
  std::vector<int> axes(size_t slot, const std::string& attribute, int rank) const;

  // Null unless the model is being adapted to other sizes than it was exported at.
  const Array* exported_input(size_t slot) const;
  const Array* exported_output() const;
  // Whether the model is being adapted, and the input is left out or has not followed the sizes.
  bool is_baked(size_t slot) const;
};

}  // namespace ortrain
