#include <algorithm>
#include <numeric>
#include <set>

#include "compiler/program/analysis.h"
#include "compiler/search/budget.h"
#include "jobs/answers/profile_report.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "training/report/html.h"
#include "training/report/measures.h"

namespace ortrain {
namespace {

constexpr double kLeft = 150;
constexpr double kWidth = 900;
constexpr double kChartHeight = 110;
constexpr double kLaneHeight = 18;
constexpr std::array kColours{"#4c6ef5", "#9775fa", "#37b24d", "#f59f00", "#868e96", "#e64980"};

// In the timeline.
constexpr size_t kMostDevicesDrawn = 8;
constexpr int64_t kMostTileLines = 150;

std::string label(double x, double y, const char* anchor, const std::string& words) {
  return text(R"(<text x="{:.0f}" y="{:.0f}" text-anchor="{}">{}</text>)", x, y, anchor, escape_html(words));
}

std::string picture(double height, const std::string& content) {
  return text(R"(<svg viewBox="0 0 {} {}" role="img">{}</svg>)", kLeft + kWidth + 10, height, content);
}

double below(const BytesByRole& bytes, int roles) { return std::accumulate(bytes.begin(), bytes.begin() + roles, 0.0); }

// For each of some equal stretches of the step, the fullest moment of a device's memory.
std::vector<BytesByRole> fullest_by_time(const Timeline& timeline, const MemoryUse& use, int device, int64_t columns) {
  const Program& program = *timeline.program;
  const double seconds = std::max(time_use(timeline).seconds, 1e-12);
  const auto column_at = [&](double time) { return std::min<int64_t>(columns - 1, time / seconds * columns); };
  std::vector<BytesByRole> fullest(columns);
  int64_t reached = 0;
  const auto raise_to = [&](int64_t last, const BytesByRole& alive) {
    for (int64_t column = std::min(reached, last); column <= last; ++column) {
      if (below(alive, kRoleCount) > below(fullest[column], kRoleCount)) fullest[column] = alive;
    }
    reached = last;
  };
  for (size_t index = 0; index < program.instructions.size(); ++index) {
    const Instruction& instruction = program.instructions[index];
    if (instruction.device == program.stand_in_for(device) && instruction.lane == Lane::compute)
      raise_to(column_at(timeline.timings[index].end), use.during(static_cast<int>(index)));
  }
  raise_to(columns - 1, use.during(static_cast<int>(program.instructions.size())));
  return fullest;
}

// Stacked areas, on the same scale of time as the streams.
std::string memory_chart(const Plan& plan, const Timeline& timeline, const MemoryUse& use, int device) {
  constexpr int64_t kColumns = 450;
  const DevicePlan& about = plan.devices[device];
  const std::vector<BytesByRole> fullest = fullest_by_time(timeline, use, device, kColumns);
  // A budget far above the plan would flatten the chart, and is only named.
  const bool draws_budget = about.budget_bytes <= 4 * about.planned_bytes;
  const auto top =
      static_cast<double>(std::max({about.planned_bytes, draws_budget ? about.budget_bytes : 0, int64_t{1}}));
  const auto height_of = [&](double bytes) { return 10 + kChartHeight * (1 - bytes / top); };
  std::string content;
  for (int role = kRoleCount - 1; role >= 0; --role) {
    std::string path = text("M{} {}", kLeft, kChartHeight + 10);
    for (const BytesByRole& alive : fullest)
      path += text("V{:.1f}h{:.3f}", height_of(below(alive, role + 1)), kWidth / kColumns);
    content += text(R"(<path fill="{}" d="{}V{}z"/>)", kColours[role], path, kChartHeight + 10);
  }
  const auto level = [&](int64_t bytes, const char* style) {
    return text(R"(<path {} d="M{} {:.1f}h{}"/>)", style, kLeft, height_of(static_cast<double>(bytes)), kWidth);
  };
  content += level(about.planned_bytes, R"(stroke="currentColor" stroke-dasharray="4")");
  if (draws_budget) content += level(about.budget_bytes, R"(stroke="#e03131" stroke-width="2")");
  content += label(kLeft - 8, 14, "end", format_bytes(static_cast<int64_t>(top))) +
             label(kLeft - 8, kChartHeight + 10, "end", "0");
  return text("<h3>{} <small>{} planned (dashed), of a budget of {}{}</small></h3>{}",
              escape_html(label_of(plan, device)), format_bytes(about.planned_bytes), format_bytes(about.budget_bytes),
              draws_budget ? " (red)" : "", picture(kChartHeight + 20, content));
}

std::string memory_charts(const Plan& plan, const Timeline& timeline) {
  constexpr std::array kRoles{"weights", "optimiser", "activations", "gradients", "workspace and tiles", "transfers"};
  std::set<std::pair<std::string, int64_t>> drawn;
  std::vector<int> devices;
  for (int device : fullest_devices(plan)) {
    const DevicePlan& about = plan.devices[device];
    if (drawn.emplace(format_bytes(about.planned_bytes), about.budget_bytes).second) devices.push_back(device);
  }
  const std::vector<MemoryUse> uses = memory_use(*timeline.program);
  std::string html = "<p>";
  for (int role = 0; role < kRoleCount; ++role)
    html += text(R"(<span><b style="color:{}">&#9632;</b> {}</span>)", kColours[role], kRoles[role]);
  if (devices.size() < plan.devices.size()) html += "<br>The devices that are not drawn take as much, or less.";
  html += "</p>";
  for (int device : devices) html += memory_chart(plan, timeline, uses[device], device);
  return html;
}

// The devices' boxes over two axes of the image, with the tiles of each one's finest pass. Devices that differ along
// other axes lie behind each other.
std::string mesh_picture(const Plan& plan, size_t down, size_t across) {
  Region all = plan.devices[0].box;
  std::map<Shape, std::vector<int>> stacks;
  for (int device = 0; device < std::ssize(plan.devices); ++device) {
    const Region& box = plan.devices[device].box;
    if (box.empty() || is_empty(box)) continue;
    all = bounding_box(all, box);
    stacks[{box[down].begin, box[across].begin}].push_back(device);
  }
  const auto rows = static_cast<double>(all[down].end);
  const auto columns = static_cast<double>(all[across].end);
  // A thin strip is drawn out of proportion, or nothing could be seen in it.
  const double scale = std::min(640 / columns, 360 / rows);
  const double width = std::max(scale * columns, 120.0);
  const double height = std::max(scale * rows, 60.0);
  std::string content;
  for (const auto& [corner, devices] : stacks) {
    const DevicePlan& device = plan.devices[devices[0]];
    const double x = kLeft + width * device.box[across].begin / columns;
    const double y = 24 + height * device.box[down].begin / rows;
    const double w = width * device.box[across].size() / columns;
    const double h = height * device.box[down].size() / rows;
    const std::string name = label_of(plan, devices[0]) + (devices.size() > 1 ? text(" +{}", devices.size() - 1) : "");
    content += text(R"svg(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" stroke="currentColor" )svg"
                    R"svg(fill="hsl({} 70% 55% / .35)"><title>{}: {}</title></rect>)svg",
                    x, y, w, h, (220 + 137 * devices[0]) % 360, escape_html(name), to_string(device.box));
    std::string lines;
    for (const size_t axis : {down, across}) {
      const int64_t extent = device.box[axis].size();
      if (device.tile.empty() || extent > kMostTileLines * device.tile[axis]) continue;
      for (int64_t edge = device.tile[axis]; edge < extent; edge += device.tile[axis]) {
        const double share = static_cast<double>(edge) / extent;
        lines += axis == down ? text("M{:.1f} {:.1f}h{:.1f}", x, y + share * h, w)
                              : text("M{:.1f} {:.1f}v{:.1f}", x + share * w, y, h);
      }
    }
    content += text(R"(<path stroke="currentColor" opacity=".25" d="{}"/>)", lines);
    const bool has_room = w > 7.0 * name.size();
    if (h > 12 && w > 18)
      content += label(x + w / 2, y + h / 2 + 4, "middle", has_room ? name : std::to_string(devices[0]));
  }
  const bool is_volume = all.size() > 3;
  const auto axis_name = [&](size_t axis) {
    return std::array{"slices", "rows", "columns"}[axis - (is_volume ? 1 : 0)];
  };
  const auto extent_label = [&](size_t axis) {
    return text("{} {}", all[axis].end, axis == 0 ? "in a batch" : axis_name(axis));
  };
  return picture(height + 30, content + label(kLeft + width / 2, 14, "middle", extent_label(across)) +
                                  label(kLeft - 8, 28 + height / 2, "end", extent_label(down)));
}

std::string mesh_section(const Plan& plan) {
  const size_t rank = plan.mesh.size();
  if (rank == 0 || (plan.devices.size() == 1 && !has_tiles(plan))) return "";
  const bool has_stacks = rank == 3 || std::ssize(plan.devices) > element_count(plan.mesh);
  std::string html = text("<h2>The mesh over the image</h2><p>Each box is a device's part{}.{}</p>",
                          has_stacks ? "; +N counts those behind it" : "",
                          has_tiles(plan) ? " Thin lines are the tiles of its finest pass." : "");
  if (rank == 3) html += mesh_picture(plan, 1, 2);
  // That view of a volume shows all, unless its columns are cut.
  if (rank < 3 || plan.mesh[2] > 1 || has_tiles(plan)) html += mesh_picture(plan, rank - 1, rank);
  return html;
}

std::string timeline_chart(const Plan& plan, const Timeline& timeline) {
  const Program& program = *timeline.program;
  const double seconds = std::max(time_use(timeline).seconds, 1e-12);
  std::map<int, std::string> bars;
  for (size_t index = 0; index < program.instructions.size(); ++index) {
    const Instruction& instruction = program.instructions[index];
    const auto [begin, end] = timeline.timings[index];
    const double width = kWidth * (end - begin) / seconds;
    if (width < 0.02 || instruction.device >= kMostDevicesDrawn) continue;
    const std::string tip =
        text("{}: {}, {:.3f} ms", instruction.layer, kernel_of(program, instruction), 1e3 * (end - begin));
    bars[instruction.stream()] +=
        text(R"(<rect x="{:.2f}" width="{:.2f}" height="{}"><title>{}</title></rect>)",
             kLeft + kWidth * begin / seconds, std::max(width - 0.3, 0.4), kLaneHeight - 4, escape_html(tip));
  }
  std::string content;
  double y = 0;
  for (const auto& [stream, rectangles] : bars) {
    const int lane = stream % kLaneCount;
    content += label(0, y + 12, "start", label_of(plan, stream / kLaneCount) + " " + name_of(static_cast<Lane>(lane)));
    content += text(R"svg(<g fill="{}" transform="translate(0 {})">{}</g>)svg", kColours[lane], y, rectangles);
    y += kLaneHeight;
  }
  content += label(kLeft, y + 14, "start", "0") + label(kLeft + kWidth, y + 14, "end", format_duration(seconds));
  const bool draws_all = plan.devices.size() <= kMostDevicesDrawn && program.twins.empty();
  return text("<p>{}Point at a bar for its layer.</p>{}",
              draws_all ? "" : text("The first few of {} devices. ", plan.devices.size()), picture(y + 20, content));
}

}  // namespace

std::string profile_page(const Profile& profile, const std::string& title) {
  std::string page = R"(<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width"><style>
:root { color-scheme: light dark } body { font: 15px system-ui, sans-serif; max-width: 1060px; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.1em; margin-top: 1.6em } svg { width: 100%; font-size: 12px } text { fill: currentColor }
text { stroke: Canvas; stroke-width: 3px; stroke-linejoin: round; paint-order: stroke }
h3 { font-size: 1em; margin: .6em 0 0 } small { font-weight: normal; margin-left: .6em }
.verdict { font-size: 1.2em; padding: .6em .8em; border-left: 6px solid #2f9e44; background: #8882 } .no { border-color: #e03131 }
pre { white-space: pre-wrap; font-size: 13px } span { margin-right: 1.4em }
</style>)";
  std::string answer = "It " + verdict(profile) + ".";
  if (profile.fits()) {
    answer += text(" A step {} {}.", profile.step_seconds ? "took" : "is predicted to take",
                   format_duration(profile.step_seconds.value_or(profile.plan.predicted_seconds)));
    if (profile.efficiency && !has_tiles(profile.plan))
      answer += text(" The predicted parallel efficiency is {:.0f}%.", 100 * *profile.efficiency);
  }
  page += text(R"(<title>Profile of {0}</title><h1>Profile of {0}</h1><p>{1}?</p><p class="verdict{2}">{3}</p><ul>)",
               escape_html(title), escape_html(profile.question), profile.fits() ? "" : " no", escape_html(answer));
  for (const std::string& remark : remarks(profile)) page += "<li>" + escape_html(remark) + "</li>";
  page += text("</ul>{}<h2>Memory over the step</h2>{}<h2>Streams, {}</h2>{}<h2>Figures</h2><pre>",
               mesh_section(profile.plan), memory_charts(profile.plan, profile.timeline),
               profile.step_seconds ? "measured" : "predicted", timeline_chart(profile.plan, profile.timeline));
  const std::vector<std::string> lines = profile_lines(profile);
  for (size_t i = 1 + remarks(profile).size(); i < lines.size(); ++i) page += escape_html(lines[i]) + "\n";
  return page + "</pre></html>\n";
}

}  // namespace ortrain
