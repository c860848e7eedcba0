#include <algorithm>

#include "compiler/program/analysis.h"
#include "jobs/answers/profile_report.h"
#include "runtime/error.h"
#include "runtime/units.h"
#include "training/report/html.h"
#include "training/report/measures.h"

namespace ortrain {
namespace {

constexpr double kLeft = 130;
constexpr double kWidth = 900;
constexpr double kChartHeight = 150;
constexpr double kLaneHeight = 18;
constexpr std::array kColours{"#4c6ef5", "#9775fa", "#37b24d", "#f59f00", "#868e96", "#e64980"};

std::string label(double x, double y, const char* anchor, const std::string& words) {
  return text(R"(<text x="{:.0f}" y="{:.0f}" text-anchor="{}">{}</text>)", x, y, anchor, escape_html(words));
}

std::string picture(double height, const std::string& content) {
  return text(R"(<svg viewBox="0 0 {} {}" role="img">{}</svg>)", kLeft + kWidth + 10, height, content);
}

// Stacked areas. Each column shows the fullest of the instructions that fall into it.
std::string memory_chart(const Program& program, int device) {
  const MemoryUse use = memory_use(program, device);
  const auto arena = static_cast<double>(std::max<int64_t>(program.arena(device, Tier::device), 1));
  const auto below = [](const BytesByRole& bytes, int roles) {
    double sum = 0;
    for (int role = 0; role < roles; ++role) sum += static_cast<double>(bytes[role]);
    return sum;
  };
  const int64_t count = std::ssize(use.alive);
  const int64_t columns = std::min<int64_t>(count, 450);
  std::string content;
  for (int role = kRoleCount - 1; role >= 0; --role) {
    std::string path = text("M{} {}", kLeft, kChartHeight + 10);
    for (int64_t column = 0; column < columns; ++column) {
      const auto fullest = std::ranges::max_element(use.alive.begin() + column * count / columns,
                                                    use.alive.begin() + (column + 1) * count / columns, {},
                                                    [&](const BytesByRole& bytes) { return below(bytes, kRoleCount); });
      path += text("V{:.1f}h{:.3f}", 10 + kChartHeight * (1 - below(*fullest, role + 1) / arena), kWidth / columns);
    }
    content += text(R"(<path fill="{}" d="{}V{}z"/>)", kColours[role], path, kChartHeight + 10);
  }
  content += text(R"(<path stroke="currentColor" stroke-dasharray="4" d="M{} 10h{}"/>)", kLeft, kWidth);
  content += label(kLeft - 8, 14, "end", format_bytes(program.arena(device, Tier::device)));
  content += label(kLeft - 8, kChartHeight + 10, "end", "0") +
             label(0, kChartHeight / 2 + 14, "start", program.devices[device].name);
  return picture(kChartHeight + 20, content);
}

std::string timeline_chart(const Timeline& timeline) {
  const Program& program = *timeline.program;
  const double seconds = std::max(time_use(timeline).seconds, 1e-12);
  std::map<int, std::string> bars;
  for (size_t index = 0; index < program.instructions.size(); ++index) {
    const Instruction& instruction = program.instructions[index];
    const auto [begin, end] = timeline.timings[index];
    const double width = kWidth * (end - begin) / seconds;
    if (width < 0.02) continue;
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
    content +=
        label(0, y + 12, "start", program.devices[stream / kLaneCount].name + " " + name_of(static_cast<Lane>(lane)));
    content += text(R"svg(<g fill="{}" transform="translate(0 {})">{}</g>)svg", kColours[lane], y, rectangles);
    y += kLaneHeight;
  }
  return picture(y + 20, content + label(kLeft, y + 14, "start", "0") +
                             label(kLeft + kWidth, y + 14, "end", format_duration(seconds)));
}

}  // namespace

std::string profile_page(const Profile& profile, const std::string& title) {
  std::string page = R"(<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width"><style>
:root { color-scheme: light dark } body { font: 15px system-ui, sans-serif; max-width: 1060px; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.1em; margin-top: 1.6em } svg { width: 100%; font-size: 12px } text { fill: currentColor }
pre { white-space: pre-wrap; font-size: 13px } span { margin-right: 1.4em }
</style>)";
  page +=
      text("<title>Profile of {0}</title><h1>Profile of {0}</h1><h2>Memory over the step</h2><p>", escape_html(title));
  for (int role = 0; role < kRoleCount; ++role) {
    page += text(R"(<span><b style="color:{}">&#9632;</b> {}</span>)", kColours[role],
                 name_of(static_cast<BufferRole>(role)));
  }
  page += "</p>";
  for (int device = 0; device < std::ssize(profile.plan.devices); ++device)
    page += memory_chart(*profile.plan.program, device);
  page += text("<h2>Streams, {}</h2>{}<h2>Figures</h2><pre>", profile.step_seconds ? "measured" : "predicted",
               timeline_chart(profile.timeline));
  for (const std::string& line : profile_lines(profile)) page += escape_html(line) + "\n";
  return page + "</pre></html>\n";
}

}  // namespace ortrain
