#include "compiler/split/tile_choice.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "compiler/program/loop.h"

namespace ortrain {
namespace {

class TileEstimate {
 public:
  TileEstimate(const Tiling& tiling, const Staging& staging, const DeviceInfo& device, const Counts& shape,
               const Tile& tile)
      : tiling_(tiling), graph_(tiling.graph()), staging_(staging), device_(device), shape_(shape), tile_(tile) {}

  TileChoice run() && {
    held_.resize(tiling_.slots().size());
    for (size_t slot = 0; slot < held_.size(); ++slot) load(slot);
    for (int place = 0; place < tiling_.size(); ++place) compute(place);
    // The last tiles in each direction are smaller.
    double tiles = 1;
    for (int direction = 0; direction < kDirectionCount; ++direction)
      tiles *= std::max(1.0, static_cast<double>(tiling_.extents()[direction]) / shape_[direction]);
    return {shape_, peak_ + (tiles > 1 ? kTilesInFlight : 1) * passing_, tiles * time_.pace() + time_.fill()};
  }

 private:
  struct Box {
    double bytes = 0;
    bool is_contiguous = true;
  };

  template <typename SizeIn>
  Box box_of(ValueId value, const SizeIn& size_in) const {
    Box box{static_cast<double>(graph_.bytes(value))};
    bool has_outer = false;
    for (int direction = 0; direction < kDirectionCount; ++direction) {
      const int axis = tiling_.axes().values[value][direction];
      if (axis == kNoAxis) continue;
      const int64_t size = size_in(direction);
      box.bytes *= static_cast<double>(size) / graph_.values[value].type.shape[axis];
      box.is_contiguous &= !has_outer || size == graph_.values[value].type.shape[axis];
      has_outer |= size > 1;
    }
    return box;
  }

  Box written(int place, ValueId value, std::vector<Range> Slice::* ranges) const {
    const NodeSpace& space = tiling_.space(place);
    return box_of(value, [&](int direction) {
      const int64_t extent = graph_.values[value].type.shape[tiling_.axes().values[value][direction]];
      const int axis = space.axes[direction];
      return axis == kNoAxis ? extent : extent * (tile_[direction]->*ranges)[place].size() / space.domain.extents[axis];
    });
  }

  void add_copy(double bytes) { time_.compute += device_.launch_seconds + 2 * bytes / device_.memory_bytes_per_second; }

  void load(size_t slot) {
    const ValueId value = tiling_.slots()[slot].value;
    const Tier tier = staging_.tiers[value];
    if (tiling_.slots()[slot].is_made || (!tiling_.is_fed(value) && tier == Tier::device)) return;
    const Box box = box_of(value, [&](int direction) { return tile_[direction]->needed[slot].size(); });
    time_.add_transfer(device_, tier, box.bytes, box.is_contiguous, &TileTime::load);
    passing_ += held_[slot] = box.bytes;
  }

  // Gives the bytes that are only there while the node runs.
  double store(int place, const Tiling::Slot& slot) {
    const Box box = written(place, slot.value, &Slice::owned);
    if (!slot.is_made) {
      add_copy(1.5 * box.bytes);
      return box.bytes;
    }
    const Tier tier = staging_.tiers[slot.value];
    if (staging_.stored[slot.value] && tier == Tier::device) {
      if (box.is_contiguous) return 0;
      add_copy(box.bytes);
      return box.bytes;
    }
    time_.add_transfer(device_, tier, box.bytes, true, &TileTime::store);
    passing_ += box.bytes;
    return 0;
  }

  void compute(int place) {
    const Node& node = tiling_.node(place);
    const NodeSpace& space = tiling_.space(place);
    double share = 1;
    for (int direction = 0; direction < kDirectionCount; ++direction) {
      const int axis = space.axes[direction];
      const auto size = static_cast<double>(tile_[direction]->computed[place].size());
      if (axis != kNoAxis) share *= size / space.domain.extents[axis];
    }
    double moved = 0;
    double passing = 0;
    for (int input = 0; input < std::ssize(node.inputs) && share > 0; ++input) {
      const int use = tiling_.use_of(place, input);
      const Box box = box_of(node.inputs[input], [&](int direction) { return tile_[direction]->reads[use].size(); });
      moved += box.bytes;
      if (box.is_contiguous || box.bytes == held_[tiling_.input_slot(place, input)]) continue;
      add_copy(box.bytes);
      passing += box.bytes;
    }
    for (int output = 0; output < std::ssize(node.outputs); ++output) {
      const int slot = tiling_.output_slot(place, output);
      const Tiling::Slot& about = tiling_.slots()[slot];
      const double bytes = written(place, about.value, &Slice::computed).bytes;
      moved += bytes;
      if (about.is_result) passing += store(place, about);
      if (about.is_made && about.last_reader > place) alive_ += held_[slot] = bytes;
    }
    peak_ = std::max(peak_, alive_ + passing);
    for (int input = 0; input < std::ssize(node.inputs); ++input) {
      const int slot = tiling_.input_slot(place, input);
      const Tiling::Slot& about = tiling_.slots()[slot];
      if (about.is_made && about.last_reader == place) alive_ -= std::exchange(held_[slot], 0);
    }
    if (space.op->is_view()) return;
    const double flops = share * space.op->flops(space.signature);
    time_.compute +=
        device_.launch_seconds + std::max(flops / device_.flops_per_second, moved / device_.memory_bytes_per_second);
  }

  const Tiling& tiling_;
  const Graph& graph_;
  const Staging& staging_;
  const DeviceInfo& device_;
  Counts shape_;
  Tile tile_;
  std::vector<double> held_;  // By slot: the bytes of the tile's buffer for it.
  double alive_ = 0;
  double peak_ = 0;
  double passing_ = 0;  // What is loaded and stored.
  TileTime time_;
};

// Sides are round, so that tiles begin where pooling windows and the files' own tiles do.
int64_t grain_of(int64_t side, int64_t period) {
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(side)));
  return std::max(std::min(period, power), power / 8);
}

// The shortest round side that makes no more tiles than the one wanted, and so leaves the last tile nearly full.
int64_t round_side(int64_t wanted, int64_t extent, int64_t period) {
  const int64_t grain = grain_of(wanted, period);
  return round_up(ceil_div(extent, ceil_div(extent, wanted / grain * grain)), grain);
}

// Each tile whose margin crosses the image's edge is a class of its own, and classes multiply over the directions. So
// tiles far narrower than their margins would take thousands of bodies, and as many times the arithmetic, to save
// little memory.
Counts least_sides(const Tiling& tiling) {
  constexpr std::array kTilesInAMargin{1, 8, 4, 2};  // By the number of spatial directions.
  constexpr int64_t kMostPositions = 4096;           // Along one direction. A pass is worked out for each.
  const Counts extents = tiling.extents();
  const auto rank = std::count_if(extents.begin() + kRows, extents.end(), [](int64_t extent) { return extent > 1; });
  Counts sides = kUncut;
  for (int direction = kRows; direction < kDirectionCount; ++direction) {
    if (extents[direction] <= 1) continue;
    const int64_t side =
        std::max<int64_t>({4, tiling.margin(direction) / kTilesInAMargin[rank], extents[direction] / kMostPositions});
    sides[direction] = round_up(side, grain_of(side, tiling.periods()[direction]));
  }
  return sides;
}

class TileSearch {
 public:
  TileSearch(const Tiling& tiling, const Staging& staging, const DeviceInfo& device, double room)
      : tiling_(tiling),
        staging_(staging),
        device_(device),
        room_(room),
        extents_(tiling.extents()),
        least_(least_sides(tiling)) {}

  TileChoice run() && {
    TileChoice choice = estimate(extents_);
    while (const std::optional<TileChoice> next = smaller(choice)) choice = *next;
    // Those steps are coarse, and leave room that would make the margins count for less.
    while (const std::optional<TileChoice> next = larger(choice)) choice = *next;
    return choice;
  }

 private:
  // Tiles from the middle of the device's part have margins all round.
  TileChoice estimate(const Counts& shape) {
    Tile tile{};
    for (int direction = 0; direction < kDirectionCount; ++direction) {
      const auto [entry, is_new] = slices_.try_emplace({direction, shape[direction]});
      if (is_new) {
        const Edges edges = tiling_.mesh(shape).edges[direction];
        entry->second = tiling_.slice(direction, edges, (std::ssize(edges) - 2) / 2);
      }
      tile[direction] = &entry->second;
    }
    return TileEstimate(tiling_, staging_, device_, shape, tile).run();
  }

  // A side of about 1 / factor the length, or 0 if there is none.
  int64_t shorter_side(int direction, int64_t side, double factor) const {
    if (side <= least_[direction]) return 0;
    const int64_t wanted = std::llround(static_cast<double>(side) / factor);
    return round_side(std::clamp(wanted, least_[direction], side - 1), extents_[direction],
                      tiling_.periods()[direction]);
  }

  std::optional<TileChoice> smaller(const TileChoice& choice) {
    const bool fits = choice.bytes <= room_;
    const double factor = fits ? 2 : std::clamp(choice.bytes / room_, 1.1, 4.0);
    std::optional<TileChoice> next;
    const auto cost = [&](const TileChoice& some) { return fits ? some.seconds : some.seconds * some.bytes; };
    for (int direction = 0; direction < kDirectionCount; ++direction) {
      Counts shape = choice.shape;
      shape[direction] = shorter_side(direction, shape[direction], factor);
      if (shape[direction] == 0) continue;
      const TileChoice other = estimate(shape);
      // The first cut only brings a second tile into flight. Later ones must save memory, which margins soon prevent.
      const double cut_off = 1 - static_cast<double>(shape[direction]) / choice.shape[direction];
      const bool helps = fits ? other.bytes <= room_ && other.seconds < 0.97 * choice.seconds
                              : choice.shape == extents_ || other.bytes < (1 - cut_off / 16) * choice.bytes;
      if (helps && (!next || cost(other) < cost(*next))) next = other;
    }
    return next;
  }

  // One side grows into the room that is left, or doubles while another is halved.
  std::optional<TileChoice> larger(const TileChoice& choice) {
    constexpr double kLeastGain = 0.005;
    std::optional<TileChoice> next;
    const auto consider = [&](Counts shape, int direction, double factor) {
      const auto wanted = static_cast<int64_t>(std::min<double>(factor * shape[direction], extents_[direction]));
      shape[direction] = round_side(wanted, extents_[direction], tiling_.periods()[direction]);
      if (shape[direction] <= choice.shape[direction]) return;
      const TileChoice other = estimate(shape);
      if (other.bytes <= room_ && other.seconds < (next ? next->seconds : (1 - kLeastGain) * choice.seconds))
        next = other;
    };
    for (int direction = 0; direction < kDirectionCount && choice.bytes <= room_; ++direction) {
      if (choice.shape[direction] >= extents_[direction]) continue;
      consider(choice.shape, direction, room_ / choice.bytes);
      for (int other = 0; other < kDirectionCount; ++other) {
        if (choice.shape[other] <= 2 * choice.shape[direction]) continue;
        Counts shape = choice.shape;
        shape[other] = shorter_side(other, shape[other], 2);
        if (shape[other] > 0) consider(shape, direction, 2);
      }
    }
    return next;
  }

  const Tiling& tiling_;
  const Staging& staging_;
  const DeviceInfo& device_;
  double room_;
  Counts extents_;
  Counts least_;
  std::map<std::pair<int, int64_t>, Slice> slices_;  // By direction and side.
};

}  // namespace

TileChoice choose_tiles(const Tiling& tiling, const Staging& staging, const DeviceInfo& device, double room) {
  return TileSearch(tiling, staging, device, room).run();
}

}  // namespace ortrain
