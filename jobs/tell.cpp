// The commands that only tell: profile, inspect and devices.
#include "jobs/answers/json_output.h"
#include "jobs/answers/profile_report.h"
#include "jobs/commands.h"
#include "runtime/atomic_file.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "training/run/output_guard.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

ProfileOptions step_of(const Recipe& recipe) {
  return {.size = recipe.study.size,
          .batch = recipe.batch,
          .work = parse_work(recipe.study.mode),
          .objective = recipe.objective,
          .optimizer = recipe.optimizer,
          .mode = recipe.mode,
          .runs = recipe.study.run ? *recipe.steps : 0,
          .find_largest = recipe.study.largest,
          .asked = recipe.execution.plan};
}

std::string describe(const DeviceInfo& device) {
  std::string line = text("{:<8}{}, {},", device.name, device.model, format_bytes(device.memory_bytes));
  for (const Precision precision : device.precisions) line += text(" {}", name_of(precision));
  return line;
}

}  // namespace

Answer answer_profile(const Recipe& recipe, Observer& observer) {
  const fs::path& page = recipe.out;
  const fs::path& trace = recipe.study.trace;
  if (recipe.steps < 1) fail("--steps must be at least 1.");
  const OutputGuard guard(files_read(recipe));
  if (!page.empty()) guard.require_file_writable(page);
  if (!trace.empty()) guard.require_file_writable(trace);
  if (!page.empty() && !trace.empty() && weakly_canonical(absolute(page)) == weakly_canonical(absolute(trace)))
    fail("--out and --trace are both '{}'. Give each a file of its own.", page.string());
  Engine engine(recipe, observer);
  // For `optimize`, a profile without --loss is of the model's own scalar output.
  const Recipe whole = recipe.study.mode == "train" ? with_card(recipe, engine.card) : recipe;
  require_effect(whole);
  const Profile result = profile(engine, step_of(whole));
  const auto write = [&](const fs::path& file, const std::function<std::string()>& content) {
    if (file.empty() || !engine.leads()) return;
    make_folder(file.parent_path());
    write_file(file, content());
  };
  write(page, [&] { return profile_page(result, recipe.model.filename()); });
  write(trace, [&] { return profile_trace(result); });
  return {.json = profile_json(result), .lines = profile_lines(result), .is_the_result = true};
}

Answer answer_inspect(const Recipe& recipe, Observer& observer) {
  if (!recipe.study.dot.empty()) {
    if (recipe.json) throw UsageError("give --dot or --json, not both.");
    Engine engine(recipe, observer);
    return {.lines = {draw_stage(engine, step_of(recipe), recipe.study.dot)}, .is_the_result = true};
  }
  if (recipe.batch < 1) fail("--batch must be at least 1.");
  const Model model(recipe.model, recipe.load);
  const Summary summary = summarize(model, recipe.batch, recipe.study.size);
  const Metadata card = metadata_of(read_card(model.metadata()));
  Answer answer{.json = to_json(summary, card), .lines = {to_string(summary)}, .is_the_result = true};
  if (!card.empty()) answer.lines.push_back("Its card: " + card.at(kCardKey));
  return answer;
}

Answer answer_devices() {
  const Machine machine = survey_machine();
  std::vector<std::string> lines;
  for (const DeviceInfo& gpu : machine.gpus.devices) lines.push_back(describe(gpu));
  lines.push_back(describe(machine.cpu));
  lines.emplace_back("The cores can be shared out among logical devices: --devices cpu:0,cpu:1");
  if (machine.gpus.devices.empty()) lines.push_back(text("CUDA is unavailable: {}", machine.gpus.why_unavailable));
  for (const auto& [name, version] : machine.gpus.versions) lines.push_back(text("{} {}", name, version));
  if (!machine.described_gpus.empty())
    lines.push_back("`profile` can also plan for GPUs that are not here: " + listing(machine.described_gpus, SIZE_MAX));
  return {.json = to_json(machine), .lines = lines, .is_the_result = true};
}

}  // namespace ortrain
