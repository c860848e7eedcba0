#include "training/report/page.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/units.h"
#include "training/report/html.h"
#include "training/report/measures.h"
#include "training/run/run_folder.h"

namespace ortrain {
namespace {

constexpr size_t kMostClassCurves = 10;

constexpr const char* kStyle = R"(
:root{color-scheme:light dark;--soft:#8882;--faint:color-mix(in srgb,CanvasText 62%,Canvas)}
body{font:14px/1.45 system-ui,sans-serif;max-width:1120px;margin:0 auto;padding:20px}
h1{font-size:22px;margin:0;overflow-wrap:anywhere}h2{font-size:16px;margin:22px 0 8px}
p,small,th{color:var(--faint);font-weight:400}p{margin:4px 0;overflow-wrap:anywhere}small{font-size:13px}
figure{margin:0}figcaption span{margin-left:8px;font-size:12px}
.cards,.charts,.panels{display:grid;gap:12px}
.cards{grid-template-columns:repeat(auto-fit,minmax(150px,1fr));margin-top:14px}
.cards div{background:var(--soft);border-radius:6px;padding:8px 12px}.cards b{display:block;font-size:22px}
.charts{grid-template-columns:repeat(auto-fill,minmax(300px,1fr))}
.panels{grid-template-columns:repeat(4,1fr);margin-bottom:10px}img{width:100%;image-rendering:pixelated;display:block}
svg text{font-size:11px;fill:var(--faint)}.rule{stroke:#8884}
polyline{fill:none;stroke:currentColor;stroke-width:1.6;stroke-linejoin:round}circle{fill:currentColor}
table{border-collapse:collapse;font-variant-numeric:tabular-nums}
td,th{padding:4px 22px 4px 0;text-align:left;border-bottom:1px solid var(--soft)}meter{width:140px}
)";

std::string base64(std::string_view bytes) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string digits;
  for (size_t at = 0; at < bytes.size(); at += 3) {
    const std::string_view group = bytes.substr(at, 3);
    uint32_t bits = 0;
    for (size_t i = 0; i < group.size(); ++i) bits |= static_cast<uint8_t>(group[i]) << (16 - 8 * i);
    for (size_t i = 0; i < 4; ++i) digits += i <= group.size() ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return digits;
}

// The epoch of best.onnx, or with no validation the last.
const EpochRecord& leading_epoch(const std::vector<EpochRecord>& history) {
  const auto best = std::ranges::find(history.rbegin(), history.rend(), true, &EpochRecord::best);
  return best == history.rend() ? history.back() : *best;
}

std::string heading(const RunView& view) {
  const RunStart& run = view.run;
  const char* state = !view.ended ? "Training" : view.step != run.total_steps ? "Stopped" : "Finished";
  const std::string data = run.batch == 0 ? "batches from an iterable"
                                          : text("batch {}, {} training and {} validation samples", run.batch,
                                                 run.training_samples, run.validation_samples);
  return text("<h1>{}</h1><p>{} at step {}{}. Loss {}, {}.</p>", escape_html(view.title), state, view.step,
              run.total_steps > 0 ? text(" of {}", run.total_steps) : "", escape_html(view.loss), data);
}

std::string cards(const std::vector<EpochRecord>& history) {
  const EpochRecord& epoch = leading_epoch(history);
  const Scores scores = epoch.validation.value_or(epoch.training);
  const std::string part = epoch.validation ? "Validation" : "Training";
  std::string html;
  const auto add = [&](const std::string& name, const std::string& value) {
    html += text("<div><small>{}</small><b>{}</b></div>", name, value);
  };
  add(epoch.best ? "Best epoch" : "Epoch", text("{}", epoch.epoch));
  add(part + " loss", text("{:.4g}", scores.loss));
  if (scores.overall) add(part + " IoU", text("{:.3f}", scores.overall->iou));
  if (scores.overall) add(part + " Dice", text("{:.3f}", scores.overall->dice));
  if (scores.psnr) add(part + " PSNR", text("{:.2f} dB", *scores.psnr));
  add("Images a second", text("{:.1f}", images_a_second(history.back())));
  return text(R"(<div class="cards">{}</div>)", html);
}

std::string charts(const RunView& view) {
  std::map<std::string, std::vector<Point>> series;
  for (const EpochRecord& epoch : view.run.history) {
    for (const auto& [name, value] : measures_of(epoch, view.run.class_names))
      series[name].push_back({static_cast<double>(epoch.epoch), value});
  }
  const auto both = [&](const char* title, const std::string& name) {
    return line_chart(title, "epoch", {{"training", series["train_" + name]}, {"validation", series["val_" + name]}});
  };
  std::vector<Curve> by_class;
  const std::string part = view.run.validates ? "val" : "train";
  for (const std::string& name : view.run.class_names) {
    if (view.run.class_names.size() <= kMostClassCurves) by_class.push_back({name, series[part + "_iou/" + name]});
  }
  return R"(<h2>Curves</h2><div class="charts">)" + both("Loss", "loss") + both("IoU", "iou") + both("Dice", "dice") +
         both("PSNR", "psnr") + line_chart("IoU by class", "epoch", by_class) +
         line_chart("Loss of each step", "step", {{"", view.step_losses}}) +
         line_chart("Learning rate", "epoch", {{"", series["learning_rate"]}}) +
         line_chart("Images a second", "epoch", {{"", series["images_per_second"]}}) + "</div>";
}

std::string pictures(const RunView& view) {
  if (view.previews.empty()) return "";
  std::string html =
      text("<h2>{} samples after step {}</h2>", view.run.validates ? "Validation" : "Training", view.previews_step);
  for (const Preview& preview : view.previews) {
    html += text(R"(<p>{}</p><div class="panels">)", escape_html(preview.name));
    for (const auto& [title, png] : preview.panels) {
      html += text(R"(<figure><img alt="{0}" src="data:image/png;base64,{1}"><figcaption>{0}</figcaption></figure>)",
                   title, base64(png));
    }
    html += "</div>";
  }
  return html;
}

std::string class_table(const RunStart& run) {
  const EpochRecord& epoch = leading_epoch(run.history);
  const std::vector<ClassScores> classes = epoch.validation.value_or(epoch.training).classes;
  if (classes.empty() || classes.size() != run.class_names.size()) return "";
  std::string html =
      text("<h2>Classes after epoch {}</h2><table><tr><th>Class<th>IoU<th>Soft IoU<th>Dice<th>Accuracy", epoch.epoch);
  for (size_t index = 0; index < classes.size(); ++index) {
    const ClassScores& scores = classes[index];
    html += text("<tr><td>{}<td>{:.3f}<td>{:.3f}<td>{:.3f}<td>{:.3f}", escape_html(run.class_names[index]), scores.iou,
                 scores.soft_iou, scores.dice, scores.accuracy);
  }
  return html + "</table>";
}

std::string device_table(const RunStart& run) {
  double flops = 0;
  for (const DevicePlan& device : run.plan.devices) flops += device.flops;
  std::string html = text(
      "<h2>Devices</h2><p>{}; strategy {}; {}.</p><table><tr><th>Device<th>Share of the arithmetic<th>Memory<th>Sent "
      "each step",
      escape_html(run.hardware), name_of(run.plan.strategy), name_of(run.precision));
  for (const DevicePlan& device : run.plan.devices) {
    const double share = flops > 0 ? device.flops / flops : 0;
    html += text(R"(<tr><td>{}<td><meter value="{:.3f}"></meter> {:.0f}%<td>{} of {}<td>{})", escape_html(device.name),
                 share, 100 * share, format_bytes(device.planned_bytes), format_bytes(device.budget_bytes),
                 format_bytes(device.sent_bytes));
  }
  html += "</table>";
  for (const std::string& note : run.plan.notes) html += text("<p>{}</p>", escape_html(note));
  return html;
}

}  // namespace

std::string report_page(const RunView& view) {
  const bool has_epochs = !view.run.history.empty();
  return text(
             R"({}<meta charset="utf-8"><meta name="viewport" content="width=device-width">{}<title>{} - ortrain</title><style>{}</style><body>)",
             kReportOpening, view.ended ? "" : R"(<meta http-equiv="refresh" content="15">)", escape_html(view.title),
             kStyle) +
         heading(view) + (has_epochs ? cards(view.run.history) : "") + charts(view) + pictures(view) +
         (has_epochs ? class_table(view.run) : "") + device_table(view.run) + "</body></html>\n";
}

}  // namespace ortrain
