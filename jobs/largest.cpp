#include "jobs/largest.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace ortrain {
namespace {

constexpr int64_t kMostSamples = 1 << 16;
constexpr double kMostPixels = 0x1p34;
constexpr double kLongestSide = 0x1p23;

// Sizes in the proportions of a given one, counted in round steps along its shortest side.
class Sizes {
 public:
  explicit Sizes(Shape given)
      : given_(std::move(given)),
        shortest_(std::ranges::min(given_)),
        step_(std::clamp<int64_t>(std::bit_floor<uint64_t>(shortest_) / 8, 1, 64)) {}

  int64_t given() const { return shortest_ / step_; }
  int64_t most() const {
    const double factor = std::min(kLongestSide / std::ranges::max(given_),
                                   std::pow(kMostPixels / element_count(given_), 1.0 / given_.size()));
    return std::max<int64_t>(given(), std::llround(factor * shortest_ / step_));
  }
  Shape at(int64_t steps) const {
    Shape size;
    for (int64_t extent : given_) size.push_back(ceil_div(extent * steps * step_, shortest_));
    return steps > 0 ? size : Shape();
  }

 private:
  Shape given_;
  int64_t shortest_;
  int64_t step_;
};

// Whether `low`, which holds, is within a share of `high`, which does not or lies beyond the limit.
bool is_settled(int64_t low, int64_t high, int64_t limit, double share) {
  return high - low <= 1 + (high > limit ? 0 : static_cast<int64_t>(share * static_cast<double>(low)));
}

// The largest number whose fullness is at most 1, to within a share, or 0. Memory grows about as the number to the
// given power, so a straight line through the last two probes finds it in a few.
int64_t largest_that_fits(const std::function<double(int64_t)>& fullness, int64_t first, int64_t limit, double power,
                          double share) {
  constexpr int kMostGuesses = 8;
  int64_t low = 0;
  int64_t high = limit + 1;
  std::pair<double, double> before{0, 0};
  for (int64_t probe = std::clamp<int64_t>(first, 1, limit), guesses = 0; !is_settled(low, high, limit, share);
       ++guesses) {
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
  for (double factor = 1.3; !is_settled(low, high, limit, 0.04); factor *= factor) {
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
                                    options.batch, kMostSamples, 1, 0)};
  const Port& input = engine.model().inputs().front();
  if (!input.is_image()) return largest;
  const Sizes sizes(options.size.empty() ? spatial_extent(input.example) : options.size);
  const int64_t steps =
      largest_that_fits([&](int64_t count) { return judged(fullness_at_full_speed, options.batch, sizes.at(count)); },
                        sizes.given(), sizes.most(), input.spatial_rank(), 0.01);
  const auto is_quick = [&](int64_t count) {
    return judged(estimated_slowdown, options.batch, sizes.at(count)) <= Largest::kMostSlowdown;
  };
  largest.size = sizes.at(steps);
  largest.quick_size = sizes.at(about_largest_that(is_quick, steps, sizes.most()));
  largest.most_tried = sizes.at(sizes.most());
  return largest;
}

}  // namespace ortrain
