// A run's numbers as named series, which the table, the event files and the page all show.
#pragma once

#include "training/report/observer.h"

namespace ortrain {

struct Measure {
  std::string name;  // "val_iou", "train_dice/nucleus"
  double value = 0;
};

// "loss", "iou", "dice/nucleus", ...
std::vector<Measure> measures_of(const Scores& scores, const std::vector<std::string>& class_names);
// The same after "train_" and "val_", and the learning rate and the speed.
std::vector<Measure> measures_of(const EpochRecord& epoch, const std::vector<std::string>& class_names);
double images_a_second(const EpochRecord& epoch);

// What --monitor watches, as a number to make small: the loss, or the negative of a score. Absent if there is none of
// that name, with or without "val_" before it.
std::optional<double> cost_of(const Scores& scores, const std::vector<std::string>& class_names, std::string_view name);
double median(std::vector<double> values);

std::string format_scores(const Scores& scores);  // "loss 0.2113, IoU 0.903, Dice 0.949"
// "cpu:0 (12.0 MiB), cpu:1 (12.0 MiB), strategy data"
std::string format_devices(const Plan& plan);

// `start` is the row's first cells, as they are to be written.
struct TableRow {
  std::string start;
  std::vector<Measure> measures;
};

std::string csv_field(const std::string& words);
// A column for every measure that any row has.
std::string csv_table(std::string_view heading, const std::vector<TableRow>& rows);
// A row an epoch.
std::string metrics_csv(const std::vector<EpochRecord>& history, const std::vector<std::string>& class_names);

}  // namespace ortrain
