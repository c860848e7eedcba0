#include <nlohmann/json.hpp>

#include "runtime/error.h"
#include "runtime/units.h"
#include "tools/common_options.h"
#include "tools/json_output.h"
#include "training/profile.h"

namespace ortrain {
namespace {

std::string to_json(const Profile& profile) {
  Json json = {{"fits", profile.plan.fits}};
  json.update(plan_json(profile.plan));
  json["host_bytes"] = profile.host_bytes;
  json["predicted_seconds"] = profile.plan.predicted_seconds;
  if (profile.step_seconds) json["step_seconds"] = *profile.step_seconds;
  json["notes"] = profile.plan.notes;
  return dump(json);
}

void describe(const Profile& profile, Console& console) {
  const Plan& plan = profile.plan;
  console.say(plan.fits ? text("fits, with strategy {}", name_of(plan.strategy))
                        : "does not fit; the least that would do is planned below");
  console.say(text("{:<10}{:>12}{:>12}{:>12}{:>12}{:>12}{:>10}", "device", "planned", "budget", "on host", "on disk",
                   "sent", "GFLOP"));
  for (const DevicePlan& device : plan.devices) {
    console.say(text("{:<10}{:>12}{:>12}{:>12}{:>12}{:>12}{:>10.1f}", device.name, format_bytes(device.planned_bytes),
                     format_bytes(device.budget_bytes), format_bytes(device.host_bytes),
                     format_bytes(device.disk_bytes), format_bytes(device.sent_bytes), device.flops / 1e9));
  }
  console.say(text("the process's peak memory, predicted: {}", format_bytes(profile.host_bytes)));
  console.say(text("a step, predicted: {}", format_duration(plan.predicted_seconds)));
  if (profile.step_seconds) console.say(text("a step, measured: {}", format_duration(*profile.step_seconds)));
  for (const std::string& note : plan.notes) console.say(note);
}

class ProfileCommand final : public Command {
 public:
  CommandHelp help() const override {
    return {"profile", "Memory and time of a step, from its plan or measured",
            R"(  ortrain profile unet.onnx --size 2960x5258 --devices gpu --memory 11GiB
  ortrain profile unet.onnx --size 512x512 --batch 16 --devices h100,h100
  ortrain profile unet.onnx --size 1024x1024 --mode infer --run
)"};
  }

  void declare(Options& options) override {
    options.size("size", "Of the images; by default the one that the model was exported at", profile_.size);
    options.value("batch", "N", "Samples at once, over all devices together", profile_.batch);
    options.parsed("mode", "NAME", "train, infer or optimize", profile_.work, parse_work).by_default("train");
    options.flag("run", "Also measure, on random data", run_);
    options.value("steps", "N", "How many steps to measure", steps_);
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
    profile_.runs = run_ ? steps_ : 0;
    const Profile result = profile(*engine_.open(call.console), profile_);
    if (call.console.wants_json()) return call.console.print_json(to_json(result));
    describe(result, call.console);
  }

 private:
  EngineArguments engine_;
  ProfileOptions profile_;
  bool run_ = false;
  int64_t steps_ = 3;
  std::vector<float> unused_;
};

}  // namespace

std::unique_ptr<Command> make_profile_command() { return std::make_unique<ProfileCommand>(); }

}  // namespace ortrain
