// The learning rate over a run.
#pragma once

#include <cstdint>
#include <limits>

namespace ortrain {

enum class ScheduleKind { constant, cosine, poly, step, plateau };

struct Schedule {
  double rate = 1e-3;
  ScheduleKind kind = ScheduleKind::constant;
  int64_t warmup_steps = 0;  // The rate climbs evenly to its full value, and the schedule begins after that.
  double least_rate = 0;
  double factor = 0.1;    // For step and plateau: what each cut multiplies by.
  int64_t every = 10;     // For step: epochs between cuts.
  int64_t patience = 10;  // For plateau: how many results in a row may fail to improve without a cut.
};

void validate(const Schedule& schedule);

// Watches a loss, and counts the cuts that PyTorch's ReduceLROnPlateau would make.
struct Plateau {
  double best = std::numeric_limits<double>::infinity();
  int64_t stalls = 0;
  int64_t cuts = 0;

  void observe(double loss, int64_t patience);
};

// Steps and epochs count from 0.
struct SchedulePosition {
  int64_t step = 0;
  int64_t total_steps = 1;
  int64_t epoch = 0;
  int64_t plateau_cuts = 0;
};

double learning_rate(const Schedule& schedule, const SchedulePosition& position);

}  // namespace ortrain
