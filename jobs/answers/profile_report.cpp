#include "jobs/answers/profile_report.h"

#include <nlohmann/json.hpp>
#include <numeric>

#include "compiler/program/analysis.h"
#include "compiler/search/budget.h"
#include "jobs/answers/json_output.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "training/report/measures.h"

namespace ortrain {
namespace {

constexpr size_t kRowsShown = 8;

// Of many devices only the fullest are listed; the JSON has all.
void add_device_rows(const Plan& plan, const std::vector<std::string>& rows, std::vector<std::string>& lines) {
  const std::vector<int> shown = fullest_devices(plan);
  for (int device : shown) lines.push_back(text("{:<14}{}", label_of(plan, device), rows[device]));
  if (shown.size() < rows.size()) lines.push_back(text("and {} more, none of them fuller", rows.size() - shown.size()));
}

void add_memory_lines(const Plan& plan, std::vector<std::string>& lines) {
  constexpr std::array kHeadings{"weights", "optimiser", "activations", "gradients", "workspace", "transfers"};
  std::string heading = text("\n{:<14}", "at peak");
  for (const char* name : kHeadings) heading += text("{:>12}", name);
  lines.push_back(heading);
  const std::vector<MemoryUse> uses = memory_use(*plan.program);
  std::vector<std::string> rows(uses.size());
  for (size_t device = 0; device < uses.size(); ++device) {
    for (int64_t bytes : uses[device].during(uses[device].peak)) rows[device] += text("{:>12}", format_bytes(bytes));
  }
  add_device_rows(plan, rows, lines);
  const auto fullest = std::ranges::max_element(plan.devices, {}, &DevicePlan::planned_bytes);
  const MemoryUse& use = uses[fullest - plan.devices.begin()];
  lines.push_back(text("\nalive at the peak on {}, the largest of {} layers and variables:",
                       label_of(plan, static_cast<int>(fullest - plan.devices.begin())), use.at_peak.size()));
  for (size_t i = 0; i < std::min(kRowsShown, use.at_peak.size()); ++i) {
    lines.push_back(text("{:>12}  {}", format_bytes(use.at_peak[i].second), use.at_peak[i].first));
  }
}

void add_time_lines(const Profile& profile, std::vector<std::string>& lines) {
  const TimeUse use = time_use(profile.timeline);
  for (const auto& [title, rows] : {std::pair("kernel", &use.by_kernel), std::pair("layer", &use.by_layer)}) {
    lines.push_back(text("\nmeasured time by {}, over all devices:", title));
    for (size_t i = 0; i < std::min(2 * kRowsShown, rows->size()); ++i) {
      lines.push_back(text("{:>9.2f} ms  {}", 1e3 * (*rows)[i].second, (*rows)[i].first));
    }
  }
  lines.emplace_back("\nbusy:");
  for (size_t i = 0; i < use.busy.size(); ++i)
    lines.back() += text(" {} {:.0f}%", label_of(profile.plan, static_cast<int>(i)), 100 * use.busy[i]);
}

template <typename Amount>
Json to_object(const std::vector<std::pair<std::string, Amount>>& rows) {
  // The names differ, and looking each one up would take time that grows with their square.
  return Json::object_t(rows.begin(), rows.end());
}

}  // namespace

std::string verdict(const Profile& profile) {
  const MachineUse& machine = profile.machine;
  if (!profile.plan.fits) {
    return text("does not fit the devices; the least that would do is planned here, with --memory {}MiB",
                ceil_div(least_budget(profile.plan), kMiB));
  }
  if (machine.fits()) return text("fits, with strategy {}", name_of(profile.plan.strategy));
  return text("does not fit the host: it needs {} of memory, and has {}; lower --memory or --host-memory",
              format_bytes(machine.memory_bytes), format_bytes(machine.memory_limit));
}

std::string label_of(const Plan& plan, int device) {
  const std::string& name = plan.devices[device].name;
  return std::ranges::count(plan.devices, name, &DevicePlan::name) > 1 ? text("{} #{}", name, device) : name;
}

std::vector<int> fullest_devices(const Plan& plan) {
  std::vector<int> devices(plan.devices.size());
  std::iota(devices.begin(), devices.end(), 0);
  std::ranges::stable_sort(devices, std::greater(), [&](int device) { return plan.devices[device].planned_bytes; });
  devices.resize(std::min(devices.size(), kRowsShown));
  std::ranges::sort(devices);
  return devices;
}

std::vector<std::string> remarks(const Profile& profile) {
  std::vector<std::string> lines = profile.plan.notes;
  if (!profile.machine.assumed.empty()) lines.push_back(profile.machine.assumed);
  lines.insert(lines.end(), profile.advice.begin(), profile.advice.end());
  return lines;
}

std::vector<std::string> profile_lines(const Profile& profile) {
  const Plan& plan = profile.plan;
  std::vector<std::string> lines = remarks(profile);
  lines.insert(lines.begin(), verdict(profile));
  lines.push_back(text("\n{:<14}{:>12}{:>12}{:>12}{:>12}{:>12}{:>12}", "device", "planned", "budget", "on host",
                       "on disk", "sent", "GFLOP"));
  std::vector<std::string> rows;
  for (const DevicePlan& device : plan.devices) {
    std::string& row = rows.emplace_back();
    for (int64_t bytes :
         {device.planned_bytes, device.budget_bytes, device.host_bytes, device.disk_bytes, device.sent_bytes}) {
      row += text("{:>12}", format_bytes(bytes));
    }
    row += text("{:>12.1f}", device.flops / 1e9);
  }
  add_device_rows(plan, rows, lines);
  add_memory_lines(plan, lines);
  if (profile.step_seconds) add_time_lines(profile, lines);
  lines.push_back(text("\nthe process's peak memory: {} predicted", format_bytes(profile.host_bytes)));
  if (profile.measured_host_bytes) lines.back() += text(", {} measured", format_bytes(*profile.measured_host_bytes));
  const MachineUse& machine = profile.machine;
  lines.push_back(text("the fullest machine: {} of {} of memory, {} of {} of disk", format_bytes(machine.memory_bytes),
                       format_bytes(machine.memory_limit), format_bytes(machine.disk_bytes),
                       format_bytes(machine.disk_limit)));
  lines.push_back(text("a step: {} predicted", format_duration(plan.predicted_seconds)));
  if (profile.step_seconds) lines.back() += text(", {} measured", format_duration(*profile.step_seconds));
  if (profile.efficiency) {
    lines.push_back(text("parallel efficiency: {:.0f}% predicted{}", 100 * *profile.efficiency,
                         has_tiles(plan) ? ", against one device that would need no tiles" : ""));
  }
  if (profile.largest) {
    const Largest& largest = *profile.largest;
    const auto words = [&](const Shape& size) {
      if (size.empty()) return std::string("no image");
      return text("an image of {}{}", to_string(size), size == largest.most_tried ? " (the largest tried)" : "");
    };
    lines.push_back(text("the largest at full speed: a batch of {} at this size; {} at this batch", largest.batch,
                         words(largest.size)));
    lines.push_back(
        text("within {:.0f}% of full speed: {}", 100 * (Largest::kMostSlowdown - 1), words(largest.quick_size)));
  }
  return lines;
}

std::string profile_json(const Profile& profile) {
  Json json = {{"fits", profile.fits()}};
  json.update(plan_json(profile.plan));
  const TimeUse time = time_use(profile.timeline);
  const std::vector<MemoryUse> uses = memory_use(*profile.plan.program);
  for (int device = 0; device < std::ssize(profile.plan.devices); ++device) {
    const MemoryUse& use = uses[device];
    Json& entry = json["devices"][device];
    for (int role = 0; role < kRoleCount; ++role)
      entry["peak_bytes"][name_of(static_cast<BufferRole>(role))] = use.during(use.peak)[role];
    entry["alive_at_peak"] = to_object(use.at_peak);
    if (profile.step_seconds) entry["busy"] = time.busy[device];
  }
  json["host_bytes"] = profile.host_bytes;
  json["machine"] = {{"memory_bytes", profile.machine.memory_bytes},
                     {"memory_limit", profile.machine.memory_limit},
                     {"disk_bytes", profile.machine.disk_bytes},
                     {"disk_limit", profile.machine.disk_limit}};
  json["predicted_seconds"] = profile.plan.predicted_seconds;
  if (profile.efficiency) json["predicted_efficiency"] = *profile.efficiency;
  if (const std::optional<Largest>& largest = profile.largest)
    json["largest"] = {
        {"batch", largest->batch}, {"size", largest->size}, {"size_within_25_percent", largest->quick_size}};
  if (profile.step_seconds) {
    json["step_seconds"] = *profile.step_seconds;
    json["measured_host_bytes"] = *profile.measured_host_bytes;
    json["seconds_by_kernel"] = to_object(time.by_kernel);
    json["seconds_by_layer"] = to_object(time.by_layer);
  }
  json["notes"] = remarks(profile);
  return dump(json);
}

std::string profile_trace(const Profile& profile) {
  const Program& program = *profile.timeline.program;
  Json events = Json::array();
  const auto label = [&](const char* what, int device, int lane, const std::string& name) {
    events.push_back({{"ph", "M"}, {"name", what}, {"pid", device}, {"tid", lane}, {"args", {{"name", name}}}});
  };
  for (int device = 0; device < std::ssize(program.devices); ++device) {
    if (program.twins.contains(device)) continue;
    label("process_name", device, 0, label_of(profile.plan, device) + (profile.step_seconds ? "" : " (predicted)"));
    for (int lane = 0; lane < kLaneCount; ++lane) label("thread_name", device, lane, name_of(static_cast<Lane>(lane)));
  }
  for (size_t index = 0; index < program.instructions.size(); ++index) {
    const Instruction& instruction = program.instructions[index];
    const auto [begin, end] = profile.timeline.timings[index];
    events.push_back({{"ph", "X"},
                      {"name", kernel_of(program, instruction)},
                      {"pid", instruction.device},
                      {"tid", static_cast<int>(instruction.lane)},
                      {"ts", 1e6 * begin},
                      {"dur", 1e6 * (end - begin)},
                      {"args", {{"layer", instruction.layer}}}});
  }
  return dump({{"traceEvents", std::move(events)}});
}

}  // namespace ortrain
