#include "training/run/run_state.h"

#include "runtime/error.h"
#include "training/step/optimizer.h"

namespace ortrain {
namespace {

constexpr std::string_view kVariables = "variable/";
constexpr std::string_view kSums = "sum/";
constexpr const char* kProgress = "progress";

// A row of doubles. One description of the state, in exchange(), serves both directions.
class Row {
 public:
  Row() = default;
  explicit Row(const Tensor& stored) : stored_(&stored) {}

  template <typename... Numbers>
  void numbers(Numbers&... values) {
    (number(values), ...);
  }

  template <typename T>
  void many(std::vector<T>& items) {
    size_t count = items.size();
    number(count);
    if (stored_ != nullptr && count > stored_->size()) ends_early();
    items.resize(count);
    for (T& item : items) exchange(item);
  }

  template <typename T>
  void maybe(std::optional<T>& item) {
    bool present = item.has_value();
    number(present);
    if (present) exchange(item ? *item : item.emplace());
  }

  void exchange(double& value) { number(value); }
  void exchange(ClassScores& scores) { numbers(scores.iou, scores.dice, scores.soft_iou, scores.accuracy); }

  void exchange(Scores& scores) {
    numbers(scores.samples, scores.loss, scores.constant_predictions);
    many(scores.classes);
    maybe(scores.overall);
    maybe(scores.psnr);
  }

  void exchange(EpochRecord& record) {
    numbers(record.epoch, record.step, record.learning_rate, record.seconds, record.best);
    exchange(record.training);
    maybe(record.validation);
  }

  void exchange(RunState& state) {
    numbers(state.step, state.last_loss, state.plateau.best, state.plateau.stalls, state.plateau.cuts, state.best_loss,
            state.best_epoch, state.epoch_seconds);
    many(state.history);
  }

  Tensor tensor() const {
    Tensor row({std::ssize(written_)}, DType::f64);
    for (int64_t i = 0; i < row.size(); ++i) row.set(i, written_[i]);
    return row;
  }

 private:
  [[noreturn]] static void ends_early() { fail("the checkpoint's record of progress is damaged."); }

  template <typename T>
  void number(T& value) {
    if (stored_ == nullptr) return written_.push_back(static_cast<double>(value));
    if (next_ == stored_->size()) ends_early();
    value = static_cast<T>(stored_->at(next_++));
  }

  const Tensor* stored_ = nullptr;
  int64_t next_ = 0;
  std::vector<double> written_;
};

NamedTensors take_with_prefix(NamedTensors& tensors, std::string_view prefix) {
  NamedTensors taken;
  for (auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) taken[name.substr(prefix.size())] = std::move(tensor);
  }
  return taken;
}

void require_same_model(const NamedTensors& variables, Engine& engine) {
  for (const std::string& name : engine.model().variable_names()) {
    const auto stored = variables.find(name);
    if (stored == variables.end() || stored->second.shape() != engine.session().variable(name).shape()) {
      fail(
          "cannot resume: the checkpoint is of another model, with no tensor like '{}'. Give the model and the options "
          "that the run began with, or choose another --out.",
          name);
    }
  }
}

}  // namespace

void save_checkpoint(RunFolder* folder, Engine& engine, const RunState& state, const RunIdentity& identity) {
  std::optional<CheckpointWriter> writer;
  if (folder != nullptr) writer.emplace(folder->place_of(kCheckpointFile));
  for (const std::string& name : engine.session().variable_names()) {
    const Tensor value = engine.session().variable(name);
    // Sums of gradients may overflow under loss scaling, and are not used again.
    if (!name.ends_with(kGradientSumSlot)) require_finite(name, value);
    if (writer) writer->add(text("{}{}", kVariables, name), value);
  }
  if (!writer) return;
  for (const auto& [name, value] : identity) writer->add(name, value);
  for (const auto& [name, sums] : state.tally.sums()) writer->add(text("{}{}", kSums, name), sums);
  Row row;
  RunState copy = state;
  row.exchange(copy);
  writer->add(kProgress, row.tensor());
  writer->commit(folder->place_of(kPreviousCheckpointFile));
}

RunState restore_checkpoint(Checkpoint checkpoint, Engine& engine, const RunIdentity& identity) {
  for (const auto& [name, value] : identity) {
    if (checkpoint.texts[name] != value) {
      fail(
          "cannot resume: {} was {} and is now {}. Give what the run began with, or train its last.onnx with another "
          "--out.",
          name, checkpoint.texts[name], value);
    }
  }
  NamedTensors variables = take_with_prefix(checkpoint.tensors, kVariables);
  require_same_model(variables, engine);
  RunState state{.tally = Tally(take_with_prefix(checkpoint.tensors, kSums))};
  Row(checkpoint.tensors[kProgress]).exchange(state);
  for (auto& [name, value] : variables) engine.session().set_variable(name, std::move(value));
  return state;
}

}  // namespace ortrain
