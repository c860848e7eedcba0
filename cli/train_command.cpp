#include "cli/common_options.h"
#include "cli/json_output.h"
#include "cli/option_file.h"
#include "cli/stop_signal.h"
#include "executor/agreement.h"
#include "jobs/train.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

// What --resume takes from the run if it is left out, since a default in its place would change what is learnt.
constexpr std::string_view kKeptOnResuming[] = {"mean",        "std",           "resize", "replace-nan",
                                                "classes",     "ignore-label",  "loss",   "class-weights",
                                                "focal-gamma", "output-weights"};

// The options that all the ranks of a job must share. Paths and devices may differ from machine to machine.
std::string account_of(const Invocation& call) {
  std::string lines;
  for (const Option& option : call.options.all()) {
    const auto given = call.arguments.find(option.name);
    if (given == call.arguments.end() || option.is_path || option.name == "devices" || option.name == "threads")
      continue;
    for (const std::string& word : given->second) lines += text("--{} {}\n", option.name, word);
  }
  return lines;
}

class TrainCommand final : public Command {
 public:
  CommandHelp help() const override {
    return {"train", "Train or fine-tune a model",
            R"(  ortrain train unet.onnx --images data/images --masks data/masks --out run
  ortrain train unet.onnx --images data/images --masks data/masks --out run --val-split 0.2 \
      --loss bce+dice --crop 256x256 --augment flip,rot90 --schedule cosine --epochs 100
  ortrain train denoiser.onnx --images noisy --targets clean --loss mse --memory 11GiB --out run
  ortrain train --config run/options.toml --out run --resume
)"};
  }

  void declare(Options& options) override {
    declare_data_options(options);
    options.group("Run");
    options.value("out", "DIR", "The folder for models, checkpoints and reports", recipe_.train.out)
        .required()
        .unrecorded();
    recipe_.declare(options);
    engine_.declare_model(options);
    engine_.declare_repairs(options);
    engine_.declare_execution(options);
  }

  void complete(Arguments& arguments, const Options& options) const override {
    if (!arguments.contains("out") || !arguments.contains("resume") || arguments.at("resume").back() != "true") return;
    const fs::path out = arguments.at("out").back();
    if (!holds_checkpoint(out) || !exists(saved_file(out, kOptionFile))) return;
    Arguments stored = read_option_file(saved_file(out, kOptionFile), options);
    std::erase_if(stored, [](const auto& entry) { return std::ranges::count(kKeptOnResuming, entry.first) == 0; });
    add_stored(arguments, std::move(stored), options);
  }

  void run(const Invocation& call) override {
    settle_options();
    require_inputs_safe(recipe_.train.out, recipe_.train.earlier, {engine_.model, call.config()});
    recipe_.train.option_file = [&call](const RunStart& start) {
      return option_file_of(start, call.options, call.arguments);
    };
    const std::unique_ptr<Engine> engine = engine_.open(call.console);
    require_agreement(engine->backend(), "the options", account_of(call));
    const auto [training, validation] = open_data(*engine);
    catch_stop_signals();
    const TrainResult result = train(*engine, training, validation, recipe_.train);
    summarize(result, call.console);
    if (call.console.wants_json()) call.console.print_json(to_json(result, channel_names(training.pairs)));
    if (result.end == TrainResult::End::interrupted) throw Interrupted();
  }

 private:
  void declare_data_options(Options& options) {
    options.group("Data");
    options.value("images", "PATH", "A folder, an image, a multi-page TIFF or a .npy file", images_).required();
    options.value("masks", "PATH", "What the model should give for them, paired by name", masks_)
        .also("targets")
        .required();
    options.group("Validation");
    options.value("val-images", "PATH", "Images to validate on", validation_images_);
    options.value("val-masks", "PATH", "Their masks", validation_masks_).also("val-targets");
    declare_named_paths(options, "val-input", "Their further inputs; by default those of --input", validation_further_);
  }

  void settle_options() {
    if (validation_images_.empty() != validation_masks_.empty())
      throw UsageError("--val-images and --val-masks go together.");
    if (validation_images_.empty() && !validation_further_.empty())
      throw UsageError("--val-input goes with --val-images.");
    recipe_.settle(!validation_images_.empty(), engine_.load.seed);
  }

  std::pair<Examples, std::optional<Examples>> open_data(Engine& engine) const {
    data::DatasetOptions settings = dataset_options(engine, recipe_.data, recipe_.train.objective.loss);
    const Examples training = open_examples(engine, images_, masks_, recipe_.further, settings);
    if (recipe_.validation_split) return training.split(*recipe_.validation_split, recipe_.train.seed);
    if (validation_images_.empty()) return {training, std::nullopt};
    settings.class_map = training.pairs.class_map();
    NamedPaths further = validation_further_;
    further.insert(recipe_.further.begin(), recipe_.further.end());
    return {training, open_examples(engine, validation_images_, validation_masks_, further, settings)};
  }

  void summarize(const TrainResult& result, Console& console) const {
    if (result.end == TrainResult::End::stopped_early) {
      console.say(text("stopped early: the validation loss has not improved for {} epochs", recipe_.train.patience));
    }
    if (result.end == TrainResult::End::interrupted) {
      console.say(text("saved after step {}; the same command with --resume goes on from there", result.steps));
    }
    console.say(text("{}: after {} steps", (recipe_.train.out / kLastModelFile).string(), result.steps));
    const auto best = std::ranges::find(result.history.rbegin(), result.history.rend(), true, &EpochRecord::best);
    if (best == result.history.rend()) return;
    console.say(text("{}: after epoch {}, validation {}", (recipe_.train.out / kBestModelFile).string(), best->epoch,
                     format_scores(*best->validation)));
  }

  EngineArguments engine_;
  TrainArguments recipe_;
  fs::path images_;
  fs::path masks_;
  fs::path validation_images_;
  fs::path validation_masks_;
  NamedPaths validation_further_;
};

}  // namespace

std::unique_ptr<Command> make_train_command() { return std::make_unique<TrainCommand>(); }

}  // namespace ortrain
