#include "training/report/page.h"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <numeric>

#include "data/cases/class_map.h"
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
figure{margin:0}figcaption span{margin-left:8px;font-size:12px;white-space:nowrap}
figcaption i,td i{display:inline-block;width:10px;height:10px;margin-right:5px;border-radius:2px;background:currentColor}
.tables{display:flex;flex-wrap:wrap;gap:0 48px}.confusion td+td,.confusion th+th{text-align:right;padding:4px 10px}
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

// The epoch of best.onnx, or with no validation the last.
const EpochRecord& leading_epoch(const std::vector<EpochRecord>& history) {
  const auto best = std::ranges::find(history.rbegin(), history.rend(), true, &EpochRecord::best);
  return best == history.rend() ? history.back() : *best;
}

// That of the channel's class in the pictures. The background, which is black there, is grey.
std::string colour_of(const RunStart& run, size_t channel) {
  const int index = static_cast<int>(channel) + (run.has_background_channel ? 0 : 1);
  const data::Colour colour = index == 0 ? data::Colour{128, 128, 128} : data::class_colour(index);
  return text("#{:02x}{:02x}{:02x}", colour[0], colour[1], colour[2]);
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
  if (scores.foreground) add("Foreground Dice", text("{:.3f}", scores.foreground->dice));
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
  const std::vector<std::string>& names = view.run.class_names;
  for (size_t c = 0; c < names.size() && names.size() <= kMostClassCurves; ++c)
    by_class.push_back({names[c], series[part + "_iou/" + names[c]], colour_of(view.run, c)});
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
                   title, absl::Base64Escape(png));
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
    html += text(R"(<tr><td><i style="color:{}"></i>{}<td>{:.3f}<td>{:.3f}<td>{:.3f}<td>{:.3f})", colour_of(run, index),
                 escape_html(run.class_names[index]), scores.iou, scores.soft_iou, scores.dice, scores.accuracy);
  }
  return html + "</table>";
}

// Each row is shaded by its own shares, so that small classes show as well as large ones.
std::string confusion_table(const Scores& scores, std::vector<std::string> names) {
  if (names.size() == 1) names.insert(names.begin(), "background");
  if (scores.confusion.empty() || scores.confusion.size() != names.size()) return "";
  std::string html = R"(<h2>Confusion</h2><table class="confusion"><tr><th>Truth \ taken for)";
  for (const std::string& name : names) html += "<th>" + escape_html(name);
  for (size_t actual = 0; actual < names.size(); ++actual) {
    const std::vector<double>& row = scores.confusion[actual];
    const double total = std::max(std::accumulate(row.begin(), row.end(), 0.0), 1.0);
    html += "<tr><td>" + escape_html(names[actual]);
    for (const double count : row) {
      html += text(R"html(<td style="background:rgb(60 130 220/{:.2f})" title="{:.0f} pixels">{:.1f}%)html",
                   0.7 * count / total, count, 100 * count / total);
    }
  }
  return html + "</table>";
}

std::string worst_table(const Scores& scores) {
  if (scores.worst.size() < 2) return "";
  std::string html = text("<h2>Worst cases</h2><table><tr><th>Case<th>{}", scores.psnr ? "PSNR" : "Dice");
  for (const auto& [name, score] : scores.worst) html += text("<tr><td>{}<td>{:.3f}", escape_html(name), score);
  return html + "</table>";
}

std::string score_tables(const RunStart& run) {
  const EpochRecord& epoch = leading_epoch(run.history);
  const Scores scores = epoch.validation.value_or(epoch.training);
  std::string html;
  for (const std::string& table : {class_table(run), confusion_table(scores, run.class_names), worst_table(scores)}) {
    if (!table.empty()) html += "<div>" + table + "</div>";
  }
  return R"(<div class="tables">)" + html + "</div>";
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
         (has_epochs ? score_tables(view.run) : "") + device_table(view.run) + "</body></html>\n";
}

}  // namespace ortrain
