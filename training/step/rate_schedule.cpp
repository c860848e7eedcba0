#include "training/step/rate_schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "runtime/error.h"

namespace ortrain {

void validate(const Schedule& schedule) {
  if (!(schedule.rate >= 0) || std::isinf(schedule.rate)) fail("--lr must be a finite number, and not negative.");
  if (!(schedule.least_rate >= 0 && schedule.least_rate <= schedule.rate)) fail("--min-lr must be between 0 and --lr.");
  if (!(schedule.factor > 0 && schedule.factor <= 1)) fail("--lr-factor must be above 0 and at most 1.");
  if (schedule.every < 1) fail("--lr-every must be at least 1.");
  if (schedule.warmup_steps < 0 || schedule.patience < 0) fail("--warmup and --lr-patience may not be negative.");
}

void Plateau::observe(double loss, int64_t patience) {
  constexpr double kLeastGain = 1e-4;
  if (loss < best * (1 - std::copysign(kLeastGain, best))) {
    best = loss;
    stalls = 0;
  } else if (++stalls > patience) {
    ++cuts;
    stalls = 0;
  }
}

double learning_rate(const Schedule& schedule, const SchedulePosition& position) {
  if (position.step < schedule.warmup_steps) return schedule.rate * (position.step + 1) / schedule.warmup_steps;
  const double span = std::max<int64_t>(position.total_steps - schedule.warmup_steps, 1);
  const double done = std::min((position.step - schedule.warmup_steps) / span, 1.0);
  const auto between = [&](double share) { return std::lerp(schedule.least_rate, schedule.rate, share); };
  const auto after = [&](int64_t cuts) {
    return std::max(schedule.rate * std::pow(schedule.factor, cuts), schedule.least_rate);
  };
  switch (schedule.kind) {
    case ScheduleKind::cosine:
      return between((1 + std::cos(std::numbers::pi * done)) / 2);
    case ScheduleKind::poly:
      return between(std::pow(1 - done, 0.9));
    case ScheduleKind::step:
      return after(position.epoch / schedule.every);
    case ScheduleKind::plateau:
      return after(position.plateau_cuts);
    case ScheduleKind::constant:
      break;
  }
  return schedule.rate;
}

}  // namespace ortrain
