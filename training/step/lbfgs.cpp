#include "training/step/lbfgs.h"

#include <cmath>

namespace ortrain {
namespace {

double dot(const Tensor& a, const Tensor& b) {
  const std::span<const float> x = a.floats();
  const std::span<const float> y = b.floats();
  double sum = 0;
  for (size_t i = 0; i < x.size(); ++i) sum += static_cast<double>(x[i]) * y[i];
  return sum;
}

void add_scaled(Tensor& target, double factor, const Tensor& source) {
  const std::span<float> x = target.floats();
  const std::span<const float> y = source.floats();
  for (size_t i = 0; i < x.size(); ++i) x[i] += factor * y[i];
}

void multiply(Tensor& target, double factor) {
  for (float& x : target.floats()) x *= factor;
}

}  // namespace

// The two-loop recursion. With no history it is the steepest descent, one unit long.
Tensor Lbfgs::direction(const Tensor& gradient) const {
  Tensor result = gradient;
  std::vector<double> shares(pairs_.size());
  for (size_t i = pairs_.size(); i-- > 0;) {
    shares[i] = dot(pairs_[i].move, result) / pairs_[i].curvature;
    add_scaled(result, -shares[i], pairs_[i].change);
  }
  multiply(result, pairs_.empty() ? 1 / std::sqrt(dot(gradient, gradient))
                                  : pairs_.back().curvature / dot(pairs_.back().change, pairs_.back().change));
  for (size_t i = 0; i < pairs_.size(); ++i) {
    add_scaled(result, shares[i] - dot(pairs_[i].change, result) / pairs_[i].curvature, pairs_[i].move);
  }
  multiply(result, -1);
  return result;
}

bool Lbfgs::search(Tensor& point, LossAndGradient& here, double rate) {
  constexpr int kMostTries = 20;
  constexpr double kSufficientShare = 1e-4;  // Of the decrease that the slope promises.
  Tensor move = direction(here.gradient);
  multiply(move, rate);
  for (int tries = 0; tries < kMostTries; ++tries, multiply(move, 0.5)) {
    const double promised = dot(move, here.gradient);
    if (!(promised < 0)) return false;
    Tensor trial = point;
    add_scaled(trial, 1, move);
    LossAndGradient there = function_(trial);
    if (!(there.loss < here.loss + kSufficientShare * promised)) continue;
    Tensor change = there.gradient;
    add_scaled(change, -1, here.gradient);
    remember(std::move(move), std::move(change));
    point = std::move(trial);
    here = std::move(there);
    return true;
  }
  return false;
}

void Lbfgs::remember(Tensor move, Tensor change) {
  const double curvature = dot(move, change);
  // Without positive curvature the pair would spoil the estimate of the Hessian.
  if (!(curvature > 1e-8 * std::sqrt(dot(move, move) * dot(change, change)))) return;
  if (pairs_.size() == history_) pairs_.pop_front();
  pairs_.push_back({std::move(move), std::move(change), curvature});
}

bool Lbfgs::step(Tensor& point, LossAndGradient& here, double rate) {
  if (search(point, here, rate)) return true;
  if (pairs_.empty()) return false;
  pairs_.clear();
  return search(point, here, rate);
}

}  // namespace ortrain
