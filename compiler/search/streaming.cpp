#include "compiler/search/streaming.h"

#include <algorithm>
#include <numeric>

namespace ortrain {
namespace {

// Pieces are unrolled, so this bounds a program's length.
constexpr int64_t kMostPieces = 512;
// A stage is cut finer while its pieces take more than this share of the peak: that is cheaper than spilling.
constexpr double kPieceShare = 1.0 / 6;
// One piece is computed while the next is loaded or the last one stored.
constexpr double kPiecesInFlight = 2;

bool same_devices(const std::vector<Share>& a, const std::vector<Share>& b) {
  return std::ranges::equal(a, b, {}, &Share::device, &Share::device);
}

}  // namespace

StreamingSearch::StreamingSearch(const Graph& graph, const GraphAxes& axes, const Placement& placement,
                                 const std::vector<DeviceInfo>& devices, std::vector<double> weights,
                                 int64_t host_bytes)
    : devices_(devices),
      weights_(std::move(weights)),
      host_bytes_left_(host_bytes),
      staging_(longest_stages(graph, axes)) {
  split_mixed_stages(placement);
  measure(graph, axes, placement);
}

void StreamingSearch::split_mixed_stages(const Placement& placement) {
  std::vector<Stage> stages;
  for (const Stage& stage : staging_.stages) {
    stages.push_back({{stage.nodes[0]}});
    for (size_t i = 1; i < stage.nodes.size(); ++i) {
      if (!same_devices(placement.shares[stage.nodes[i]], placement.shares[stage.nodes[i - 1]])) stages.emplace_back();
      stages.back().nodes.push_back(stage.nodes[i]);
    }
  }
  staging_.stages = std::move(stages);
}

void StreamingSearch::measure(const Graph& graph, const GraphAxes& axes, const Placement& placement) {
  const std::vector<bool> stored = stored_values(graph, staging_.stages);
  const std::vector<double> nothing(devices_.size());
  const int count = static_cast<int>(staging_.stages.size());
  resident_.assign(count, nothing);
  passing_.assign(count, nothing);
  most_pieces_.assign(count, 1);
  std::vector<Tenant> all(graph.values.size(), {.bytes = nothing});

  for (int stage = 0; stage < count; ++stage) {
    for (int index : staging_.stages[stage].nodes) {
      const Node& node = graph.nodes[index];
      const NodeSpace& space = axes.nodes[index];
      const auto touch = [&](ValueId value) {
        if (all[value].stages.empty() || all[value].stages.back() != stage) all[value].stages.push_back(stage);
      };
      std::ranges::for_each(node.inputs, touch);
      std::ranges::for_each(node.outputs, touch);
      for (const Share& share : placement.shares[index]) {
        if (is_empty(share.part)) continue;
        most_pieces_[stage] = std::clamp(most_pieces(space, share.part), most_pieces_[stage], kMostPieces);
        for (int i = 0; i < std::ssize(node.inputs); ++i) {
          if (graph.values[node.inputs[i]].kind != ValueKind::input) continue;
          passing_[stage][share.device] +=
              element_count(space.reads(i, share.part)) * size_of(graph.dtype(node.inputs[i]));
        }
        for (int i = 0; i < std::ssize(node.outputs) && node.phase != Phase::update; ++i) {
          const ValueId value = node.outputs[i];
          const auto bytes =
              static_cast<double>(element_count(space.writes(i, share.part)) * size_of(graph.dtype(value)));
          (stored[value] ? all[value].bytes : passing_[stage])[share.device] += bytes;
          all[value].can_spill =
              !space.reduces(i, kSamples) && !space.reduces(i, kRows) && axes.values[value][kSamples] <= 0 &&
              axes.values[value][kRows] <= 1 &&
              (axes.values[value][kSamples] == 0 || graph.shape(value).empty() || graph.shape(value)[0] == 1);
        }
      }
    }
  }

  for (ValueId value = 0; value < std::ssize(all); ++value) {
    Tenant& tenant = all[value];
    if (graph.values[value].kind == ValueKind::input) staging_.tiers[value] = Tier::host;
    if (tenant.stages.empty()) continue;
    for (int device : placement.homes[value]) {
      for (std::vector<double>& stage : resident_) stage[device] += static_cast<double>(graph.bytes(value));
    }
    if (!stored[value]) continue;
    for (int stage = tenant.stages.front(); stage <= tenant.stages.back(); ++stage) {
      std::ranges::transform(resident_[stage], tenant.bytes, resident_[stage].begin(), std::plus());
    }
    tenant.value = value;
    if (tenant.can_spill) tenants_.push_back(std::move(tenant));
  }
}

StreamingSearch::Spot StreamingSearch::fullest() const {
  Spot spot;
  for (int stage = 0; stage < std::ssize(resident_); ++stage) {
    for (int device = 0; device < std::ssize(devices_); ++device) {
      const double bytes = resident_[stage][device] + passing_[stage][device] / staging_.stages[stage].pieces;
      if (bytes * weights_[device] > spot.bytes) spot = {stage, device, bytes * weights_[device]};
    }
  }
  return spot;
}

bool StreamingSearch::cut_finer(int stage) {
  int& pieces = staging_.stages[stage].pieces;
  if (pieces >= most_pieces_[stage]) return false;
  pieces = static_cast<int>(std::min<int64_t>(2 * pieces, most_pieces_[stage]));
  return true;
}

// The best value to spill waits long and is seldom touched.
bool StreamingSearch::spill_one(const Spot& spot) {
  const auto merit = [&](const Tenant& tenant) {
    const bool is_alive = tenant.stages.front() <= spot.stage && spot.stage <= tenant.stages.back();
    const bool stays_whole = most_pieces_[spot.stage] == 1 && std::ranges::binary_search(tenant.stages, spot.stage);
    const bool matters = tenant.bytes[spot.device] * weights_[spot.device] * 1024 >= spot.bytes;
    if (!is_alive || stays_whole || !matters) return 0.0;
    return (tenant.stages.back() - tenant.stages.front() + 1.0) / static_cast<double>(tenant.stages.size());
  };
  const auto best = std::ranges::max_element(tenants_, {}, merit);
  if (best == tenants_.end() || merit(*best) == 0) return false;

  for (size_t device = 0; device < devices_.size(); ++device) {
    const double bytes = best->bytes[device];
    for (int stage = best->stages.front(); stage <= best->stages.back(); ++stage) resident_[stage][device] -= bytes;
    for (int stage : best->stages) passing_[stage][device] += (most_pieces_[stage] > 1 ? kPiecesInFlight : 1) * bytes;
  }
  const auto total = static_cast<int64_t>(std::accumulate(best->bytes.begin(), best->bytes.end(), 0.0));
  const bool fits_host = !devices_[spot.device].shares_host_memory && total <= host_bytes_left_;
  if (fits_host) host_bytes_left_ -= total;
  staging_.tiers[best->value] = fits_host ? Tier::host : Tier::disk;
  tenants_.erase(best);
  return true;
}

bool StreamingSearch::relieve() {
  if (resident_.empty()) return false;
  const Spot spot = fullest();
  const double piece = passing_[spot.stage][spot.device] / staging_.stages[spot.stage].pieces * weights_[spot.device];
  if (piece > kPieceShare * spot.bytes && cut_finer(spot.stage)) return true;
  return spill_one(spot) || (piece * 64 > spot.bytes && cut_finer(spot.stage));
}

}  // namespace ortrain
