#include "cli/common_options.h"
#include "cli/profile_report.h"
#include "runtime/atomic_file.h"
#include "runtime/error.h"
#include "training/run/input_guard.h"

namespace ortrain {
namespace {

class ProfileCommand final : public Command {
 public:
  CommandHelp help() const override {
    return {"profile", "Memory and time of a step, from its plan or measured",
            R"(  ortrain profile unet.onnx --size 2960x5258 --devices gpu --memory 11GiB
  ortrain profile unet.onnx --size 512x512 --batch 16 --devices h100,h100
  ortrain profile unet.onnx --size 1024x1024 --mode infer --run --out report.html
)"};
  }

  void declare(Options& options) override {
    options.size("size", "Of the images; by default the one that the model was exported at", profile_.size);
    options.value("batch", "N", "Samples at once, over all devices together", profile_.batch);
    options.parsed("mode", "NAME", "train, infer or optimize", profile_.work, parse_work).by_default("train");
    options.flag("run", "Also measure, on random data", run_);
    options.value("steps", "N", "How many steps to measure", steps_).only_with(Condition::given("run"));
    options.flag("largest", "Also find the largest batch and image that fit at full speed", profile_.find_largest);
    options.value("out", "FILE", "Write a page with memory over the step and the streams' timeline", page_);
    options.value("trace", "FILE", "Write the timeline for Perfetto", trace_);
    declare_objective(options, profile_.objective);
    declare_optimizer(options, profile_.optimizer);
    options.value("accumulate", "N", "Batches whose gradients make one step", profile_.optimizer.accumulate);
    engine_.declare_model(options);
    engine_.declare_repairs(options);
    options.flag("freeze-bn", "BatchNorm uses and keeps its stored statistics", profile_.mode.batch_statistics, false);
    options.flag("no-dropout", "Turn all dropout off", profile_.mode.dropout, false);
    options.value("mean", "LIST", "Has no effect on a profile", unused_);
    options.value("std", "LIST", "Likewise", unused_);
    engine_.declare_execution(options);
  }

  void run(const Invocation& call) override {
    if (steps_ < 1) fail("--steps must be at least 1.");
    const InputGuard guard({engine_.model, call.config()});
    guard.require_apart(page_);
    guard.require_apart(trace_);
    if (!page_.empty() && !trace_.empty() && weakly_canonical(absolute(page_)) == weakly_canonical(absolute(trace_)))
      fail("--out and --trace are both '{}'. Give each a file of its own.", page_.string());
    profile_.runs = run_ ? steps_ : 0;
    const std::unique_ptr<Engine> engine = engine_.open(call.console);
    const Profile result = profile(*engine, profile_);
    if (!page_.empty() && engine->leads()) write_file(page_, profile_page(result, engine_.model.filename()));
    if (!trace_.empty() && engine->leads()) write_file(trace_, profile_trace(result));
    if (call.console.wants_json()) return call.console.print_json(profile_json(result));
    for (const std::string& line : profile_lines(result)) call.console.say(line);
  }

 private:
  EngineArguments engine_;
  ProfileOptions profile_;
  std::filesystem::path page_;
  std::filesystem::path trace_;
  bool run_ = false;
  int64_t steps_ = 3;
  std::vector<float> unused_;
};

}  // namespace

std::unique_ptr<Command> make_profile_command() { return std::make_unique<ProfileCommand>(); }

}  // namespace ortrain
