// An ONNX model, repaired for training, that can be bound to any size it allows and saved with new weights.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/graph.h"

namespace ortrain {

struct LoadOptions {
  bool restore_biases = false;
  std::optional<float> bn_momentum;  // In ONNX's and Keras's sense: the share of the old statistic that is kept.
  float dropout = 0;                 // If positive, the rate of the dropout to put after each block.
  bool reinitialize = false;         // Frozen tensors keep their values.
  uint64_t seed = 0;
  // Globs on tensor names, each of which must match something; `unfreeze` wins. A BatchNorm whose moving statistics
  // are frozen uses them.
  std::vector<std::string> freeze;
  std::vector<std::string> unfreeze;
  // The outputs to compute, by name and in this order; by default all. Saving keeps the others.
  std::vector<std::string> outputs;
};

// How the user's model arranges a tensor. In graphs both image layouts are [N, spatial..., C].
enum class Layout { channels_first, channels_last, other };

inline constexpr int64_t kFreeExtent = -1;

// An input or output of the model. Graphs feed and give all of them as f32.
struct Port {
  std::string name;
  Layout layout = Layout::other;
  // Tensor::transposed(to_ours) turns the user's layout into ours.
  std::vector<int> to_ours;
  // In our layout: what the file declares, with kFreeExtent where it leaves that open. Fixed extents do not bind us.
  Shape declared;
  // In our layout, for inputs that the model is known to take: the declared ones if they are fixed.
  Shape example;

  bool is_image() const { return layout != Layout::other; }
  int spatial_rank() const { return is_image() ? static_cast<int>(example.size()) - 2 : 0; }
  Shape example_size() const { return is_image() ? Shape(example.begin() + 1, example.end() - 1) : Shape{}; }
  int64_t channels() const { return example.empty() ? 1 : example.back(); }
  std::vector<int> to_users() const { return inverse_permutation(to_ours); }
};

struct Mode {
  bool batch_statistics = false;  // BatchNorm uses the batch's statistics, and moves its stored ones.
  bool dropout = false;
};

// The name of the i64 scalar input from which dropout draws.
inline constexpr const char* kDropoutKey = "ortrain/dropout_key";

// The function, along the last axis, that an output ends in.
enum class Head { none, sigmoid, softmax, log_softmax };

struct BoundOutput {
  std::string name;
  ValueId value = kNoValue;  // In our layout.
  Head head = Head::none;
  ValueId logits = kNoValue;  // What the head is applied to; `value` itself if there is none.
  // False for an output, such as a scalar loss, whose first axis is not the samples.
  bool per_sample = true;
  bool has_stray_softmax = false;  // It ends in a Softmax along something other than its channels.
};

// For work that takes the channels for classes. Throws an Error if they cannot be.
void require_softmax_over_classes(const BoundOutput& output);

// The forward pass at one size. Graph::outputs is left empty, and dead nodes in place, for the caller to settle.
struct BoundModel {
  Graph graph;
  std::vector<ValueId> inputs;  // In the order of Model::inputs(), and with their names.
  std::vector<BoundOutput> outputs;
  std::vector<ValueId> trainable;
  ValueId dropout_key = kNoValue;  // Only if the graph drops anything.
};

// The extents that one spatial axis of the input may have: least, least + step, and so on.
struct SizeRule {
  int64_t least = 1;
  int64_t step = 1;      // 0 if `least` is the only one.
  std::string baked_in;  // Then: the node that is in the way, and why.
};

using Metadata = std::map<std::string, std::string>;

struct ImportedModel;
struct OnnxModel;

// A size is the spatial extents of the first input, height first. Const members may be called from several threads.
class Model {
 public:
  // Throws an Error that names the file and the cause, and every unsupported operator at once.
  explicit Model(const std::filesystem::path& file, const LoadOptions& options = {});
  // From the content of a file that holds all its weights. `name` is for messages.
  static Model from_bytes(std::string_view bytes, const std::string& name);
  ~Model();
  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;

  // What someone about to train should know: untied tensors, BatchNorm that the exporter folded away. A paragraph each.
  const std::vector<std::string>& notes() const;
  const std::vector<Port>& inputs() const;
  const std::vector<Port>& outputs() const;
  const Metadata& metadata() const;

  // The shapes of all inputs, in our layout. Images as large as the first in the example stay so.
  // For a first input that is no image, `size` is empty.
  std::vector<Shape> input_shapes(int64_t batch, const Shape& size) const;
  // Shapes are in our layout. Throws an Error that names the node which cannot take them.
  BoundModel bind(const std::vector<Shape>& input_shapes, Mode mode = {}) const;

  // The spatial extents of the first output; nothing if the model cannot take the size. Empty if that is no image.
  std::optional<Shape> output_size(const Shape& size) const;
  // The smallest size that the model takes and that is nowhere below `at_least`. Nothing if a smaller one is baked in:
  // then inputs().front().example is the window to slide, and size_rules() says why. These three try sizes out, which
  // takes milliseconds each, so keep their answers.
  std::optional<Shape> valid_size(const Shape& at_least) const;
  std::vector<SizeRule> size_rules() const;

  // Weights and moving statistics, frozen ones too, in our layout and under the names that graphs use for them.
  // Moves them out of the model, so it can be called once. Everything else still works afterwards.
  NamedTensors take_variables();
  std::vector<std::string> variable_names() const;

  // Writes the user's own graph, set for inference, whole or not at all. `variable` is asked once for each of
  // variable_names(). `metadata` is added to the model's own.
  void save(const std::filesystem::path& file, const std::function<Tensor(const std::string&)>& variable,
            const Metadata& metadata = {}) const;

  // For the rest of models/.
  const ImportedModel& imported() const { return *imported_; }

 private:
  Model(const std::string& name, const std::function<OnnxModel()>& read, const LoadOptions& options);

  std::unique_ptr<ImportedModel> imported_;
};

}  // namespace ortrain
