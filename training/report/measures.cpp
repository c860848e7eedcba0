#include "training/report/measures.h"

#include <algorithm>
#include <map>

#include "runtime/error.h"
#include "runtime/units.h"
#include "training/run/run_folder.h"

namespace ortrain {
namespace {

void add_class_scores(std::vector<Measure>& measures, const std::string& suffix, const ClassScores& scores) {
  measures.insert(measures.end(), {{"iou" + suffix, scores.iou},
                                   {"dice" + suffix, scores.dice},
                                   {"soft_iou" + suffix, scores.soft_iou},
                                   {"accuracy" + suffix, scores.accuracy}});
}

}  // namespace

double images_a_second(const EpochRecord& epoch) {
  return epoch.seconds > 0 ? epoch.training.samples / epoch.seconds : 0;
}

std::vector<Measure> measures_of(const Scores& scores, const std::vector<std::string>& class_names) {
  std::vector<Measure> measures = {{"loss", scores.loss}};
  if (scores.psnr) measures.push_back({"psnr", *scores.psnr});
  if (scores.overall) add_class_scores(measures, "", *scores.overall);
  if (scores.foreground) {
    measures.insert(measures.end(),
                    {{"foreground_iou", scores.foreground->iou}, {"foreground_dice", scores.foreground->dice}});
  }
  if (scores.classes.size() < 2) return measures;
  for (size_t index = 0; index < scores.classes.size(); ++index) {
    add_class_scores(measures, "/" + (index < class_names.size() ? class_names[index] : text("{}", index)),
                     scores.classes[index]);
  }
  return measures;
}

std::vector<Measure> measures_of(const EpochRecord& epoch, const std::vector<std::string>& class_names) {
  std::vector<Measure> measures = {{"learning_rate", epoch.learning_rate},
                                   {"seconds", epoch.seconds},
                                   {"images_per_second", images_a_second(epoch)}};
  for (const auto& [name, value] : measures_of(epoch.training, class_names))
    measures.push_back({"train_" + name, value});
  if (!epoch.validation) return measures;
  for (const auto& [name, value] : measures_of(*epoch.validation, class_names))
    measures.push_back({"val_" + name, value});
  return measures;
}

std::optional<double> cost_of(const Scores& scores, const std::vector<std::string>& class_names,
                              std::string_view name) {
  if (name.starts_with("val_")) name.remove_prefix(4);
  for (const Measure& measure : measures_of(scores, class_names)) {
    if (measure.name == name) return name == "loss" ? measure.value : -measure.value;
  }
  return std::nullopt;
}

double median(std::vector<double> values) {
  if (values.empty()) return 0;
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

std::string format_scores(const Scores& scores) {
  std::string line = text("loss {:.4g}", scores.loss);
  if (scores.overall) line += text(", IoU {:.3f}, Dice {:.3f}", scores.overall->iou, scores.overall->dice);
  if (scores.foreground) line += text(" (foreground {:.3f}, {:.3f})", scores.foreground->iou, scores.foreground->dice);
  if (scores.psnr) line += text(", PSNR {:.2f} dB", *scores.psnr);
  return line;
}

std::string format_devices(const Plan& plan) {
  std::string line;
  for (const DevicePlan& device : plan.devices) {
    line += text("{}{} ({})", line.empty() ? "" : ", ", device.name, format_bytes(device.planned_bytes));
  }
  return plan.devices.size() > 1 ? text("{}, strategy {}", line, name_of(plan.strategy)) : line;
}

std::string csv_field(const std::string& words) {
  if (words.find_first_of(",;\"\t\r\n") == std::string::npos) return words;
  std::string field = "\"";
  for (const char letter : words) field.append(letter == '"' ? 2 : 1, letter);
  return field + '"';
}

// Every measure's name starts with a word of ours, so a spreadsheet takes none for a formula.
std::string csv_table(std::string_view heading, const std::vector<TableRow>& rows) {
  std::string table(heading);
  std::map<std::string, size_t> columns;
  for (const TableRow& row : rows) {
    for (const Measure& measure : row.measures) {
      if (columns.emplace(measure.name, columns.size()).second) table += "," + csv_field(measure.name);
    }
  }
  for (const TableRow& row : rows) {
    std::vector<std::string> cells(columns.size());
    for (const Measure& measure : row.measures) cells[columns.at(measure.name)] = text("{:.7g}", measure.value);
    table += "\n" + row.start;
    for (const std::string& cell : cells) table += "," + cell;
  }
  return table + "\n";
}

std::string metrics_csv(const std::vector<EpochRecord>& history, const std::vector<std::string>& class_names) {
  std::vector<TableRow> rows;
  for (const EpochRecord& epoch : history)
    rows.push_back({text("{},{}", epoch.epoch, epoch.step), measures_of(epoch, class_names)});
  return csv_table(kMetricsOpening, rows);
}

}  // namespace ortrain
