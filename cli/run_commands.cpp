// The commands that run a model without training it: eval, infer and optimize.
#include "cli/common_options.h"
#include "cli/json_output.h"
#include "cli/stop_signal.h"
#include "jobs/evaluate.h"
#include "jobs/result_files.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

class EvalCommand final : public Command {
 public:
  CommandHelp help() const override {
    return {"eval", "Loss and metrics, with no update",
            R"(  ortrain eval run/best.onnx --images test/images --masks test/masks
  ortrain eval denoiser.onnx --images noisy --targets clean --loss mse --json
)"};
  }

  void declare(Options& options) override {
    options.group("Data");
    options.value("images", "PATH", "A folder, an image, a multi-page TIFF or a .npy file", images_).required();
    options.value("masks", "PATH", "What the model should give for them, paired by name", masks_)
        .also("targets")
        .required();
    declare_further_inputs(options, further_);
    declare_batch(options, batch_);
    declare_data(options, data_);
    declare_objective(options, objective_);
    engine_.declare_model(options);
    // So that a recipe's options can be given as they are.
    options.flag("freeze-bn", "Has no effect: evaluation always uses the stored statistics", always_so_);
    options.flag("no-dropout", "Has no effect: evaluation never drops anything", always_so_);
    engine_.declare_execution(options);
  }

  void run(const Invocation& call) override {
    Console& console = call.console;
    const std::unique_ptr<Engine> engine = engine_.open(console);
    if (objective_.loss.terms.empty()) objective_.loss.terms = remembered_loss(*engine).terms;
    const Examples examples =
        open_examples(*engine, images_, masks_, further_, dataset_options(*engine, data_, objective_.loss));
    tell_classes(*engine, examples.pairs);
    const Scores scores = Evaluator(*engine, examples, objective_, batch_).run();
    if (scores.constant_predictions) console.warn("the model predicts one class everywhere.");
    const std::vector<std::string> names = channel_names(examples.pairs);
    if (console.wants_json()) return console.print_json(to_json(scores, names));
    console.say(text("{} samples: {}", scores.samples, format_scores(scores)));
    if (!scores.overall) return;
    const auto row = [&](const std::string& name, const ClassScores& one) {
      console.say(
          text("{:<20}{:>8.4f}{:>8.4f}{:>10.4f}{:>10.4f}", name, one.iou, one.dice, one.soft_iou, one.accuracy));
    };
    console.say(text("{:<20}{:>8}{:>8}{:>10}{:>10}", "", "IoU", "Dice", "soft IoU", "accuracy"));
    for (size_t c = 0; c < scores.classes.size(); ++c) row(names[c], scores.classes[c]);
    if (scores.classes.size() > 1) row("overall", *scores.overall);
  }

 private:
  EngineArguments engine_;
  DataOptions data_;
  Objective objective_;
  fs::path images_;
  fs::path masks_;
  NamedPaths further_;
  std::optional<int64_t> batch_;
  bool always_so_ = false;
};

class InferCommand final : public Command {
 public:
  CommandHelp help() const override {
    return {"infer", "Predict", R"(  ortrain infer run/best.onnx new_images --out predicted --overlay
  ortrain infer run/best.onnx slide.tif --out slide_mask.tif --memory 2GiB
  ortrain infer denoiser.onnx noisy.png --out clean.png --write values
  ortrain infer model.onnx x.npy --out y.npy
)"};
  }

  void declare(Options& options) override {
    engine_.declare_model(options);
    options
        .custom("inputs", "INPUT", "Folders, images, multi-page TIFFs or .npy files",
                [this](const std::string& path) { parse_value(path, inputs_.emplace_back()); })
        .positional()
        .repeatable();
    options.group("Data");
    declare_prediction(options, predict_);
    options.group("Results");
    options.value("out", "PATH", "A folder, an image or a .npy file", files_.out).required();
    declare_result_files(options, files_);
    engine_.declare_execution(options);
  }

  void run(const Invocation& call) override {
    const std::unique_ptr<Engine> engine = engine_.open(call.console);
    catch_stop_signals();
    files_.other_inputs = {engine_.model, call.config()};
    const int64_t samples = predict_files(*engine, inputs_, predict_, files_);
    if (call.console.wants_json()) return call.console.print_json(written_json(files_.out, "samples", samples));
    call.console.say(text("{}: {} predicted", files_.out.string(), samples));
  }

 private:
  EngineArguments engine_;
  std::vector<fs::path> inputs_;
  PredictOptions predict_;
  FileOptions files_;
};

class OptimizeCommand final : public Command {
 public:
  CommandHelp help() const override {
    return {"optimize", "Descend on the input and leave the weights alone",
            R"(  ortrain optimize style_loss.onnx photo.jpg --out styled.png --optimizer lbfgs --steps 300
  ortrain optimize model.onnx x.npy --targets y.npy --loss mse --out better_x.npy
)"};
  }

  void declare(Options& options) override {
    engine_.declare_model(options);
    options.value("start", "INPUT", "The image or .npy file to begin from", optimize_.input).positional();
    options.flag("freeze-bn", "Has no effect: the stored statistics are always used", always_so_);
    options.flag("no-dropout", "Has no effect: nothing is ever dropped", always_so_);
    options.group("Data");
    options.value("out", "PATH", "An image, a .npy file or a folder", optimize_.out).required();
    options
        .value("targets", "PATH", "What the output should be; without it the model's scalar output is minimised",
               optimize_.targets)
        .also("masks");
    declare_further_inputs(options, optimize_.further_inputs);
    options.value("batch", "N", "Has no effect: all samples descend together", batch_);
    declare_data(options, optimize_.data);
    declare_objective(options, optimize_.objective);
    declare_optimizer(options, optimize_.optimizer);
    options.value("steps", "N", "Updates", optimize_.steps);
    options.value("lr", "RATE", "The learning rate; by default 0.01, or 1 for lbfgs", rate_);
    declare_schedule(options, optimize_.schedule, "STEPS");
    options.value("history", "N", "Steps that lbfgs remembers, at two copies of the input each", optimize_.history)
        .only_with(Condition::one_of("optimizer", {"lbfgs"}));
    options.value("checkpoint-every", "STEPS", "Write --out this often; 0 for only at the end",
                  optimize_.checkpoint_every);
    engine_.declare_execution(options);
  }

  void run(const Invocation& call) override {
    Console& console = call.console;
    optimize_.schedule.rate = rate_.value_or(optimize_.optimizer.kind == OptimizerKind::lbfgs ? 1 : 0.01);
    optimize_.other_inputs = {engine_.model, call.config()};
    for (const char* name : {"classes", "ignore-label", "skip-unpaired", "class-weights", "output-weights"}) {
      if (optimize_.targets.empty() && call.arguments.contains(name))
        fail("--{} has no effect without --targets. Give that too, or leave it out.", name);
    }
    const std::unique_ptr<Engine> engine = engine_.open(console);
    std::vector<LossTerm>& terms = optimize_.objective.loss.terms;
    if (terms.empty() && !optimize_.targets.empty()) terms = remembered_loss(*engine).terms;
    console.expect_steps(optimize_.steps);
    catch_stop_signals();
    const OptimizeResult result = optimize(*engine, optimize_);
    console.say(text("{}: loss {:.6g} at step {}, on {}", optimize_.out.string(), result.loss, result.steps,
                     format_devices(result.plan)));
    if (console.wants_json()) console.print_json(to_json(result));
    if (console.wants_stop()) throw Interrupted();
  }

 private:
  EngineArguments engine_;
  OptimizeOptions optimize_;
  std::optional<double> rate_;
  std::optional<int64_t> batch_;
  bool always_so_ = false;
};

}  // namespace

std::unique_ptr<Command> make_eval_command() { return std::make_unique<EvalCommand>(); }
std::unique_ptr<Command> make_infer_command() { return std::make_unique<InferCommand>(); }
std::unique_ptr<Command> make_optimize_command() { return std::make_unique<OptimizeCommand>(); }

}  // namespace ortrain
