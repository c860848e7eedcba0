// The commands that only tell: inspect and devices.
#include "cli/common_options.h"
#include "cli/json_output.h"
#include "jobs/profile.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

class InspectCommand final : public Command {
 public:
  CommandHelp help() const override {
    return {"inspect", "A model's layers, variables and valid sizes, and what its exporter dropped",
            R"(  ortrain inspect unet.onnx
  ortrain inspect unet.onnx --size 512x512 --freeze 'encoder.*'
  ortrain inspect unet.onnx --dot training | dot -Tsvg > step.svg
  ortrain inspect unet.onnx --dot program --devices cpu:0,cpu:1 --strategy spatial
)"};
  }

  void declare(Options& options) override {
    options.size("size", "Give shapes and arithmetic for images of this size", step_.size);
    options.value("batch", "N", "And for this many samples", step_.batch);
    options.value("dot", "STAGE",
                  "Print the graph for Graphviz: imported, training (with loss, gradients and updates), fused, "
                  "final (with recomputation and narrow types) or program (on the devices' streams)",
                  stage_);
    options.value("mode", "MODE", "What the last three of those stages are for: train, infer or optimize", mode_);
    engine_.declare_model(options);
    engine_.declare_repairs(options);
    engine_.declare_execution(options);
  }

  void run(const Invocation& call) override {
    if (!stage_.empty()) return call.console.say(drawing(call.console));
    if (step_.batch < 1) fail("--batch must be at least 1.");
    const Summary summary = summarize(Model(engine_.model, engine_.load), step_.batch, step_.size);
    if (call.console.wants_json()) return call.console.print_json(to_json(summary));
    call.console.say(to_string(summary));
  }

 private:
  std::string drawing(Console& console) {
    if (console.wants_json()) throw UsageError("give --dot or --json, not both.");
    step_.work = parse_work(mode_);
    return draw_stage(*engine_.open(console), step_, stage_);
  }

  EngineArguments engine_;
  ProfileOptions step_;
  std::string stage_;
  std::string mode_ = "train";
};

class DevicesCommand final : public Command {
 public:
  CommandHelp help() const override {
    return {"devices", "What this machine has, and why a back end is unavailable", "  ortrain devices\n"};
  }

  void declare(Options& /*options*/) override {}

  void run(const Invocation& call) override {
    Console& console = call.console;
    const Machine machine = survey_machine();
    if (console.wants_json()) return console.print_json(to_json(machine));
    for (const DeviceInfo& gpu : machine.gpus.devices) console.say(describe(gpu));
    console.say(describe(machine.cpu));
    console.say("The cores can be shared out among logical devices: --devices cpu:0,cpu:1");
    if (machine.gpus.devices.empty()) console.say(text("CUDA is unavailable: {}", machine.gpus.why_unavailable));
    for (const auto& [name, version] : machine.gpus.versions) console.say(text("{} {}", name, version));
    std::string described;
    for (const std::string& name : machine.described_gpus) described += " " + name;
    if (!described.empty()) console.say(text("`profile` can also plan for GPUs that are not here:{}", described));
  }

 private:
  static std::string describe(const DeviceInfo& device) {
    std::string line = text("{:<8}{}, {},", device.name, device.model, format_bytes(device.memory_bytes));
    for (const Precision precision : device.precisions) line += text(" {}", name_of(precision));
    return line;
  }
};

}  // namespace

std::unique_ptr<Command> make_inspect_command() { return std::make_unique<InspectCommand>(); }
std::unique_ptr<Command> make_devices_command() { return std::make_unique<DevicesCommand>(); }

}  // namespace ortrain
