#include "executor/trials.h"

#include <algorithm>
#include <set>

#include "compiler/program/loop.h"
#include "executor/kernel_trial.h"
#include "executor/replays.h"
#include "runtime/error.h"
#include "runtime/user_cache.h"

namespace ortrain {
namespace {

constexpr const char* kCacheKind = "kernel-verdicts-v1";
// A value that rounding or a tie has tipped can spoil one trial, but a fault spoils them all.
constexpr int kAttempts = 3;

struct Subject {
  const GpuKernel& kernel;
  int device;
  const std::string& layer;
};

std::vector<Subject> kernels_in(const Program& program) {
  std::vector<Subject> kernels;
  for (const Instruction& instruction : program.instructions) {
    if (const auto* launch = instruction.as<Launch>()) {
      if (const auto* kernel = dynamic_cast<const GpuKernel*>(launch->kernel.get()))
        kernels.push_back({*kernel, instruction.device, instruction.layer});
    } else if (const auto* loop = instruction.as<Loop>()) {
      for (const Body& body : loop->tiles->bodies) {
        for (const Subject& inner : kernels_in(body.program))
          kernels.push_back({inner.kernel, instruction.device, inner.layer});
      }
    }
  }
  return kernels;
}

std::string key_of(const DeviceInfo& device, Precision precision, const GpuKernel& kernel) {
  std::string form = kernel.request().op->describe() + kernel.name();
  for (const auto* operands : {&kernel.request().inputs, &kernel.request().outputs}) {
    for (const Operand& operand : *operands) form += text(" {} {}", name_of(operand.dtype), to_string(operand.shape()));
  }
  return text("{}; {}; {} {:x}", device.fingerprint, name_of(precision), kernel.request().op->name(),
              std::hash<std::string>()(form));
}

void require_sound(const Subject& subject, Backend& backend, Backend& reference, const std::string& key) {
  const GpuKernel& kernel = subject.kernel;
  if (read_from_cache(kCacheKind, key) == "sound") return;
  for (int seed = 0; seed < kAttempts; ++seed) {
    const Verdict verdict = try_kernel(kernel, backend, subject.device, reference, seed);
    if (verdict == Verdict::sound) write_to_cache(kCacheKind, key, "sound");
    if (verdict != Verdict::wrong) return;
  }
  const DeviceInfo& device = backend.devices()[subject.device];
  fail(
      "'{}' ({}, by {}) gives wrong results on {} ({}) for {}. That is a fault of ortrain or of this GPU: please "
      "report "
      "it. Another --precision or --batch may avoid it, and ORTRAIN_GPU_TRIALS=0 runs regardless.",
      subject.layer, kernel.request().op->name(), kernel.name(), device.name, device.model,
      to_string(kernel.request().outputs[0].shape()));
}

void require_sound_kernels(const std::vector<Subject>& kernels, Backend& backend, Backend& reference) {
  std::set<std::string> tried;
  for (const Subject& subject : kernels) {
    const DeviceInfo& device = backend.devices()[subject.device];
    if (device.rank != backend.rank()) continue;
    const std::string key = key_of(device, backend.options().precision, subject.kernel);
    if (tried.insert(key).second) require_sound(subject, backend, reference, key);
  }
}

}  // namespace

Plan make_tried_plan(const Graph& graph, Backend& backend, const PlanOptions& options, Backend& reference) {
  for (;;) {
    Plan plan = make_plan(graph, backend, options);
    if (!plan.fits || backend.devices()[0].is_only_described || !makes_trials()) return plan;
    const std::vector<Subject> kernels = kernels_in(*plan.program);
    // Every process tries every engine, those of other processes on a GPU of its own, so that all come to one plan.
    if (std::ranges::count_if(kernels, [](const Subject& each) { return !each.kernel.engines_pass(); }) > 0) continue;
    require_sound_kernels(kernels, backend, reference);
    return plan;
  }
}

}  // namespace ortrain
