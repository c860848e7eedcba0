#include "jobs/largest.h"

#include <algorithm>
#include <cmath>

namespace ortrain {
namespace {

constexpr int64_t kMostSamples = 1 << 16;
// Sizes are tried in steps of this many pixels on the shortest side.
constexpr int64_t kSideStep = 64;
constexpr int64_t kMostSteps = 2048;

// The largest number whose fullness is at most 1, or 0. Memory grows about as the number to the given power, so a
// straight line through the last two probes finds it in a few.
int64_t largest_that_fits(const std::function<double(int64_t)>& fullness, int64_t first, int64_t limit, double power) {
  constexpr int kMostGuesses = 8;
  int64_t low = 0;
  int64_t high = limit + 1;
  std::pair<double, double> before{0, 0};
  for (int64_t probe = std::clamp<int64_t>(first, 1, limit), guesses = 0; high - low > 1; ++guesses) {
    const std::pair now(std::pow(static_cast<double>(probe), power), fullness(probe));
    (now.second <= 1 ? low : high) = probe;
    const double slope = (now.second - before.second) / (now.first - before.first);
    const double guess = std::pow(std::max(0.0, now.first + (1 - now.second) / slope), 1 / power);
    const bool can_guess = guesses < kMostGuesses && slope > 0 && std::isfinite(now.second) && std::isfinite(guess);
    probe = can_guess ? static_cast<int64_t>(std::min<double>(guess, limit)) : std::min((low + high) / 2, 2 * low + 1);
    probe = std::max(low + 1, std::min(probe, high - 1));
    before = now;
  }
  return low;
}

// The largest number from `low` on for which `holds` does, to within a few percent.
int64_t about_largest_that(const std::function<bool(int64_t)>& holds, int64_t low, int64_t limit) {
  int64_t high = limit + 1;
  for (double factor = 1.3; high - low > 1 + low / 25; factor *= factor) {
    const auto beyond = static_cast<int64_t>(std::min<double>(limit, factor * static_cast<double>(low) + 1));
    const int64_t probe = high > limit ? beyond : std::llround(std::sqrt((static_cast<double>(low) + 0.5) * high));
    const int64_t within = std::clamp(probe, low + 1, high - 1);
    (holds(within) ? low : high) = within;
  }
  return low;
}

}  // namespace

Largest find_largest(Engine& engine, const ProfileOptions& options) {
  const auto judged = [&](const auto& judge, int64_t batch, const Shape& size) {
    ProfileOptions trial = options;
    trial.batch = batch;
    trial.size = size;
    if (!size.empty() && !engine.geometry().covering_frame(size)) return HUGE_VAL;
    return judge(profiled_graph(engine, trial), engine.backend(), engine.execution().plan);
  };
  Largest largest{largest_that_fits([&](int64_t batch) { return judged(fullness_at_full_speed, batch, options.size); },
                                    options.batch, kMostSamples, 1)};
  const Port& input = engine.model().inputs().front();
  if (!input.is_image()) return largest;
  const Shape given = options.size.empty() ? spatial_extent(input.example) : options.size;
  const auto scaled = [&](int64_t steps) {
    Shape size;
    for (int64_t extent : given) size.push_back(ceil_div(extent * steps * kSideStep, std::ranges::min(given)));
    return steps > 0 ? size : Shape();
  };
  const int64_t steps =
      largest_that_fits([&](int64_t count) { return judged(fullness_at_full_speed, options.batch, scaled(count)); },
                        std::ranges::min(given) / kSideStep, kMostSteps, static_cast<double>(given.size()));
  largest.size = scaled(steps);
  const auto is_quick = [&](int64_t count) {
    return judged(estimated_slowdown, options.batch, scaled(count)) <= Largest::kMostSlowdown;
  };
  const int64_t quick_steps = about_largest_that(is_quick, steps, kMostSteps);
  largest.quick_size = scaled(quick_steps);
  largest.is_quick_at_any_size = quick_steps > kMostSteps * 9 / 10;
  return largest;
}

}  // namespace ortrain
