#include "compiler/search/out_of_core.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <queue>
#include <ranges>
#include <set>
#include <utility>

#include "compiler/split/tile_choice.h"

namespace ortrain {
namespace {

// Bounds the length of a program in which every layer's statistics take a pass from the input.
constexpr int64_t kMostNodesInPasses = 200000;
// Values are spilled until this share of a budget is left for tiles. Wide margins make large tiles worth more.
constexpr double kRoomShare = 1.0 / 6;
constexpr double kRoomShareWithMargins = 0.6;
// Of the leanest layout so far, what one that is slower may take.
constexpr double kClearlySmaller = 0.9;

// The bytes that a tier holds during each pass.
class Occupancy {
 public:
  Occupancy(size_t passes, int64_t limit) : bytes_(passes), limit_(limit) {}

  bool take(int first, int last, int64_t bytes) {
    const auto begin = bytes_.begin() + first;
    const auto end = bytes_.begin() + last + 1;
    if (bytes > limit_ || *std::max_element(begin, end) > limit_ - bytes) return false;
    std::for_each(begin, end, [&](int64_t& held) { held += bytes; });
    return true;
  }

 private:
  std::vector<int64_t> bytes_;
  int64_t limit_;
};

}  // namespace

OutOfCoreSearch::OutOfCoreSearch(const Graph& graph, const GraphAxes& axes, const Placement& placement,
                                 const std::vector<DeviceInfo>& devices, Storing storing)
    : graph_(graph),
      axes_(axes),
      placement_(placement),
      devices_(devices),
      planner_(graph, axes, placement, devices.back().rank > 0),
      fixed_(devices.size()) {
  const auto padded = [&](ValueId value) {
    return static_cast<double>(round_up(graph.bytes(value), kBufferAlignment));
  };
  const Uses uses(graph);
  for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
    if (uses.consumers[value].empty()) continue;
    for (int device : placement.homes[value]) fixed_[device] += padded(value);
    if (graph.values[value].kind != ValueKind::constant) continue;
    for (const Share& share : placement.shares[uses.consumers[value][0]]) fixed_[share.device] += padded(value);
  }

  const std::vector<ValueId>& all = planner_.boundaries();
  if (storing == Storing::all_boundaries) {
    choices_ = {all};
    return;
  }
  // The coarse levels of a U-Net are small to keep and dear to make again. A network of one level has every few kept.
  const auto size_class = [&](ValueId value) { return std::bit_width(static_cast<uint64_t>(graph.bytes(value))); };
  const auto add_those = [&](const auto& is_stored) {
    std::vector<ValueId>& stored = choices_.emplace_back();
    for (size_t i = 0; i < all.size(); ++i) {
      if (is_stored(i)) stored.push_back(all[i]);
    }
  };
  choices_.emplace_back();
  std::set<uint64_t> size_classes;
  for (ValueId value : all) size_classes.insert(size_class(value));
  for (uint64_t limit : size_classes) {
    if (limit > *size_classes.begin()) add_those([&](size_t i) { return size_class(all[i]) < limit; });
  }
  for (size_t stride = 3; size_classes.size() <= 3 && stride < std::min<size_t>(all.size(), 30); stride *= 3)
    add_those([&](size_t i) { return i % stride == 0; });
}

std::optional<OutOfCoreSearch::Layout> OutOfCoreSearch::layout_storing(const std::vector<ValueId>& stored,
                                                                       double to_beat) const {
  Layout layout{{.stored = planner_.storing(stored), .tiers = std::vector(graph_.values.size(), Tier::device)}};
  double rate = 0;
  for (const DeviceInfo& device : devices_) rate += device.flops_per_second;
  const auto is_expensive = [&](int node) { return !graph_.nodes[node].op->is_cheap(); };
  double least_seconds = 0;
  int64_t nodes_left = kMostNodesInPasses + 8 * std::ssize(graph_.nodes);
  std::optional<std::vector<Pass>> passes = planner_.passes(layout.staging.stored, [&](int node) {
    if (is_expensive(node)) least_seconds += graph_.nodes[node].op->flops(axes_.nodes[node].signature) / rate;
    return --nodes_left >= 0 && least_seconds < to_beat;
  });
  if (!passes) return std::nullopt;
  layout.staging.passes = std::move(*passes);
  layout.tenants = tenants_of(layout.staging);
  layout.has_margins = std::ranges::any_of(
      layout.staging.passes, [&](const Pass& pass) { return std::ranges::count_if(pass.nodes, is_expensive) > 6; });
  return layout;
}

std::vector<OutOfCoreSearch::Tenant> OutOfCoreSearch::tenants_of(const Staging& staging) const {
  std::vector<Tenant> tenants;
  std::vector<int> tenant_of(graph_.values.size(), -1);
  for (int number = 0; number < std::ssize(staging.passes); ++number) {
    const Pass& pass = staging.passes[number];
    for (int index : pass.nodes) {
      const Node& node = graph_.nodes[index];
      for (ValueId input : node.inputs) {
        if (tenant_of[input] < 0 || tenants[tenant_of[input]].last == number) continue;
        tenants[tenant_of[input]].last = number;
        ++tenants[tenant_of[input]].touches;
      }
      for (int output = 0; output < std::ssize(node.outputs); ++output) {
        const ValueId value = node.outputs[output];
        // New values of variables take the old ones' memory.
        const bool waits =
            pass.is_tiled() ? staging.stored[value] || axes_.nodes[index].is_sum(output) : node.phase != Phase::update;
        if (!waits || tenant_of[value] >= 0) continue;
        tenant_of[value] = static_cast<int>(tenants.size());
        Tenant& tenant = tenants.emplace_back(Tenant{value, std::vector<double>(devices_.size()), number, number, 1});
        for (const Share& share : placement_.shares[index]) {
          const int64_t elements =
              is_empty(share.part) ? 0 : element_count(axes_.nodes[index].writes(output, share.part));
          tenant.bytes[share.device] = round_up(elements * size_of(graph_.dtype(value)), kBufferAlignment);
        }
      }
    }
  }
  return tenants;
}

// One sweep over the passes will do, since a spill only lightens those before. The best value to spill waits long and
// is seldom touched.
std::vector<double> OutOfCoreSearch::spill(const Layout& layout, const std::vector<double>& limits,
                                           const Budgets& budgets, std::vector<Tier>& tiers) const {
  const size_t passes = layout.staging.passes.size();
  Occupancy host(passes, devices_[0].shares_host_memory ? 0 : budgets.host_bytes);
  Occupancy disk(passes, budgets.disk_bytes);
  const auto sweep = [&](bool spills) {
    std::vector<double> held(devices_.size());
    std::vector<double> most = held;
    const auto change = [&](const Tenant& tenant, double sign) {
      for (size_t device = 0; device < held.size(); ++device) held[device] += sign * tenant.bytes[device];
    };
    std::multimap<int, const Tenant*> leaving;
    std::priority_queue<std::pair<double, const Tenant*>> by_merit;
    for (const Tenant& tenant : layout.tenants) {
      for (; !leaving.empty() && leaving.begin()->first < tenant.first; leaving.erase(leaving.begin())) {
        if (tiers[leaving.begin()->second->value] == Tier::device) change(*leaving.begin()->second, -1);
      }
      if (tiers[tenant.value] != Tier::device) continue;
      change(tenant, 1);
      leaving.emplace(tenant.last, &tenant);
      if (spills && layout.staging.stored[tenant.value] && planner_.can_spill(tenant.value))
        by_merit.emplace((tenant.last - tenant.first + 1.0) / tenant.touches, &tenant);
      for (; !by_merit.empty() && !std::ranges::equal(held, limits, std::less_equal()); by_merit.pop()) {
        const Tenant& best = *by_merit.top().second;
        const int64_t bytes = fullest_machine(devices_, [&](int device) { return std::llround(best.bytes[device]); });
        if (best.last < tenant.first || bytes == 0) continue;
        if (host.take(best.first, best.last, bytes)) {
          tiers[best.value] = Tier::host;
        } else if (disk.take(best.first, best.last, bytes)) {
          tiers[best.value] = Tier::disk;
        }
        if (tiers[best.value] != Tier::device) change(best, -1);
      }
      std::ranges::transform(most, held, most.begin(), [](double a, double b) { return std::max(a, b); });
    }
    std::ranges::transform(most, fixed_, most.begin(), std::plus());
    return most;
  };
  sweep(true);
  return sweep(false);
}

bool OutOfCoreSearch::add_tiles(Sketch& sketch, bool must_fit, double to_beat) const {
  const Staging& staging = sketch.staging;
  std::vector<double> largest(devices_.size());
  for (const Pass& pass : staging.passes) {
    // Of devices that are alike, the one with the largest part stands for all.
    std::map<std::pair<double, uint64_t>, const Share*> examples;
    const std::vector<Share>& shares = placement_.shares[pass.nodes.back()];
    const auto example_for = [&](const Share& share) -> const Share*& {
      const std::pair kind(devices_[share.device].flops_per_second,
                           std::bit_floor<uint64_t>(staging.room[share.device]));
      return examples.try_emplace(kind, &share).first->second;
    };
    for (const Share& share : shares) {
      if (element_count(share.part) > element_count(example_for(share)->part)) example_for(share) = &share;
    }
    double slowest = devices_[0].launch_seconds;
    for (auto entry = examples.begin(); pass.is_tiled() && entry != examples.end(); ++entry) {
      const int device = entry->second->device;
      const auto room = static_cast<double>(staging.room[device]);
      const Tiling tiling(graph_, axes_, placement_, pass, device);
      if (!tiling.has_work()) continue;
      const TileChoice choice = choose_tiles(tiling, staging, devices_[device], kTileShareOfRoom * room);
      if (must_fit && choice.bytes > room) return false;
      slowest = std::max(slowest, choice.seconds);
      for (const Share& share : shares) {
        if (example_for(share) == entry->second) largest[share.device] = std::max(largest[share.device], choice.bytes);
      }
    }
    sketch.seconds += slowest;
    if (sketch.seconds >= to_beat) return false;
  }
  std::ranges::transform(sketch.bytes, largest, sketch.bytes.begin(), std::plus());
  return true;
}

std::optional<Sketch> OutOfCoreSearch::fastest(const Budgets& budgets, double to_beat) const {
  std::optional<Sketch> best;
  for (const std::vector<ValueId>& stored : choices_) {
    const std::optional<Layout> layout = layout_storing(stored, to_beat);
    if (!layout) continue;
    std::vector<Tier> tried;
    // If even the smallest tiles need more than their share, all is spilled that can be.
    for (const double share : {layout->has_margins ? kRoomShareWithMargins : kRoomShare, 1.0}) {
      std::vector<double> limits;
      for (size_t device = 0; device < devices_.size(); ++device)
        limits.push_back(std::max(0.0, (1 - share) * (static_cast<double>(budgets.devices[device]) - fixed_[device])));
      Sketch sketch{layout->staging};
      sketch.bytes = spill(*layout, limits, budgets, sketch.staging.tiers);
      if (budgets.fullness(sketch.bytes) > 1 || std::exchange(tried, sketch.staging.tiers) == sketch.staging.tiers)
        continue;
      for (size_t device = 0; device < devices_.size(); ++device)
        sketch.staging.room.push_back(budgets.devices[device] - std::llround(sketch.bytes[device]));
      if (add_tiles(sketch, true, to_beat)) {
        to_beat = sketch.seconds;
        best = std::move(sketch);
        break;
      }
      if (sketch.seconds >= to_beat) break;
    }
  }
  return best;
}

std::optional<Sketch> OutOfCoreSearch::leanest(const Budgets& budgets) const {
  std::optional<Sketch> best;
  // The last layouts store the most, and are the quickest both to weigh and to run.
  for (const std::vector<ValueId>& stored : choices_ | std::views::reverse) {
    const std::optional<Layout> layout = layout_storing(stored, HUGE_VAL);
    if (!layout) continue;
    Sketch sketch{layout->staging};
    const std::vector<double> resident =
        spill(*layout, std::vector<double>(devices_.size()), budgets, sketch.staging.tiers);
    const double to_beat = best ? kClearlySmaller * std::ranges::max(best->bytes) : HUGE_VAL;
    if (std::ranges::max(resident) >= to_beat) continue;
    sketch.bytes = resident;
    // Tiles far smaller than what must stay would cost much time and save little.
    sketch.staging.room.assign(devices_.size(), std::llround(std::ranges::max(resident) / 4) + 1);
    add_tiles(sketch, false, HUGE_VAL);
    // What the hungriest pass needs, the others may have too.
    for (size_t device = 0; device < devices_.size(); ++device) {
      int64_t& room = sketch.staging.room[device];
      room = std::max<int64_t>(room, std::ceil(sketch.bytes[device] - resident[device]));
    }
    if (std::ranges::max(sketch.bytes) < to_beat) best = std::move(sketch);
  }
  return best;
}

}  // namespace ortrain
