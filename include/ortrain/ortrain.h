// ortrain's public C++ interface. It needs C++17 and no other header of the project; see docs/python-and-cpp.md.
//
// When the input, the options or the machine are at fault, functions throw std::runtime_error with the message that the
// command line would give. A std::logic_error is a bug in ortrain.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#pragma GCC visibility push(default)
namespace ortrain::api {

// The command line's options without their dashes: {{"loss", "bce+dice"}, {"crop", "256x256"}, {"freeze-bn", "true"}}.
// A name that is repeated makes a list.
using Options = std::vector<std::pair<std::string, std::string>>;

// Packed and row-major, in the model's own layout, with samples along the first axis. Where the model has a
// preparation, such as a mean, the option "prepared" says whether an array has had it.
struct Array {
  std::vector<int64_t> shape;
  std::vector<float> values;
};

// A folder, an image, a multi-page TIFF or a .npy file; an array; or several such paths, in order.
using Data = std::variant<std::filesystem::path, Array, std::vector<std::filesystem::path>>;

struct Pairs {
  Data images;
  Data targets;
  std::optional<Data> weights = std::nullopt;  // Of each pixel's loss: as the targets, with one channel.
};

// Gives the next batch, and nothing at the end of a pass. The call after that begins the next pass.
using Batches = std::function<std::optional<Pairs>()>;

// Batches whose number in a pass is known, as schedules need.
struct CountedBatches {
  Batches next;
  int64_t count = 0;
};

using Source = std::variant<Pairs, Batches, CountedBatches>;

// Named as the columns of metrics.csv are: "epoch", "train_loss", "val_iou", "val_dice/nucleus".
using Metrics = std::map<std::string, double>;

// Any may be empty. They are called on the calling thread, and what they throw ends the call as `should_stop` does and
// then comes out of it. In `on_step` and `on_epoch` the model has the weights of that moment.
struct Callbacks {
  std::function<void(const Metrics&)> on_step;  // step, epoch, loss, learning_rate, seconds
  std::function<void(const Metrics&)> on_epoch;
  std::function<void(const std::string& message, bool is_warning)> on_message;
  // Asked between steps. Training then saves and returns; other work throws.
  std::function<bool()> should_stop;
};

// An ONNX model on its devices. Use it from one thread at a time, and only in the process that opened it.
class Model {
 public:
  // Takes the options that concern the model and the devices, such as "devices", "memory", "freeze" and "seed".
  explicit Model(const std::filesystem::path& file, const Options& options = {}, const Callbacks& callbacks = {});
  ~Model();
  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;

  // Takes the other options of `ortrain train`, and writes nothing unless "out" is among them. Gives each epoch's
  // metrics. With "dry-run", this and the other calls that give metrics do no work, and give "host_bytes".
  std::vector<Metrics> fit(Source training, std::optional<Source> validation = {}, const Options& options = {},
                           const Callbacks& callbacks = {});
  // "samples", "loss", and "iou", "dice", "soft_iou" and "accuracy" or else "psnr".
  Metrics evaluate(Source data, const Options& options = {}, const Callbacks& callbacks = {});
  // The first output; with the option "write" its "probabilities", or "masks" with the values that the training masks
  // had. The images must have one size.
  Array predict(Data images, const Options& options = {}, const Callbacks& callbacks = {});
  // As `ortrain infer`. Gives the number of samples.
  int64_t predict_to(const std::filesystem::path& images, const std::filesystem::path& out, const Options& options = {},
                     const Callbacks& callbacks = {});
  int64_t predict_to(const std::vector<std::filesystem::path>& images, const std::filesystem::path& out,
                     const Options& options = {}, const Callbacks& callbacks = {});
  // As `ortrain optimize`. Gives "steps" and "loss".
  Metrics optimize(const std::filesystem::path& start, const std::filesystem::path& out, const Options& options = {},
                   const Callbacks& callbacks = {});
  // What `ortrain profile --json` and `ortrain inspect --json` print for the model's file and options.
  std::string profile(const Options& options = {}) const;
  std::string inspect(const Options& options = {}) const;

  // Weights and moving statistics, with the names and shapes that they have in the ONNX file.
  std::map<std::string, Array> weights();
  // Sets those that are given, or none if one does not fit.
  void set_weights(const std::map<std::string, Array>& weights);
  // The model's own graph with the present weights.
  void save(const std::filesystem::path& file);

 private:
  class State;
  std::unique_ptr<State> state_;
};

// As `ortrain new unet`.
void new_unet(const std::filesystem::path& file, const Options& options = {});
std::string version();

}  // namespace ortrain::api
#pragma GCC visibility pop
