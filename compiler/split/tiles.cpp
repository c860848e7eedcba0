#include "compiler/split/tiles.h"

#include <algorithm>
#include <cmath>

namespace ortrain {
namespace {

Range hull(Range a, Range b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

int64_t extent_along(const Shape& shape, int axis) { return axis == kNoAxis ? 1 : shape[axis]; }

}  // namespace

Staging in_core(const Graph& graph) {
  return {one_node_a_pass(graph), std::vector<bool>(graph.values.size()),
          std::vector(graph.values.size(), Tier::device)};
}

Tiling::Tiling(const Graph& graph, const GraphAxes& axes, const Placement& placement, const Pass& pass, int device)
    : graph_(graph), axes_(axes), pass_(pass), parts_(pass.nodes.size()) {
  for (int place = 0; place < size(); ++place) {
    first_uses_.push_back(static_cast<int>(used_slots_.size()));
    for (ValueId input : node(place).inputs) slots_[add_slot(input)].last_reader = place;
    for (int output = 0; output < std::ssize(node(place).outputs); ++output) {
      const int slot = add_slot(node(place).outputs[output]);
      slots_[slot] = {slots_[slot].value, place, output, !space(place).is_sum(output)};
    }
  }
  for (ValueId result : pass.results) {
    Slot& slot = slots_[slot_of(result)];
    slot.is_result = true;
    const std::vector<Share>& shares = placement.shares[pass.nodes[slot.place]];
    const auto share = std::ranges::find(shares, device, &Share::device);
    if (share != shares.end() && !is_empty(share->part)) parts_[slot.place] = share->part;
  }
  measure();
}

int Tiling::add_slot(ValueId value) {
  const auto [entry, is_new] = slot_of_.try_emplace(value, static_cast<int>(slots_.size()));
  if (is_new) slots_.push_back({value});
  return used_slots_.emplace_back(entry->second);
}

void Tiling::measure() {
  for (int place = 0; place < size(); ++place) {
    has_work_ |= !parts_[place].empty();
    for (int direction = 0; direction < kDirectionCount && !parts_[place].empty(); ++direction) {
      const int axis = space(place).axes[direction];
      if (extent_along(space(place).domain.extents, axis) <= whole_[direction]) continue;
      whole_[direction] = space(place).domain.extents[axis];
      ranges_[direction] = parts_[place][axis];
    }
  }
  // Winograd's tiles repeat every four pixels.
  std::fill(periods_.begin() + kRows, periods_.end(), 4);
  for (int place = 0; place < size(); ++place) {
    for (int direction = kRows; direction < kDirectionCount; ++direction) {
      const int axis = space(place).axes[direction];
      if (axis == kNoAxis) continue;
      const double ratio = static_cast<double>(whole_[direction]) / space(place).domain.extents[axis];
      periods_[direction] = std::max<int64_t>(periods_[direction], std::exp2(std::round(std::log2(ratio))));
    }
  }
}

bool Tiling::is_fed(ValueId value) const {
  return graph_.values[value].kind == ValueKind::input &&
         std::ranges::count(axes_.values[value], kNoAxis) < kDirectionCount;
}

Counts Tiling::extents() const {
  Counts result{};
  std::ranges::transform(ranges_, result.begin(), &Range::size);
  return result;
}

// The probe lies off the middle, where a mirrored read would coincide with a plain one.
int64_t Tiling::margin(int direction) const {
  const int64_t all = whole_[direction];
  const int64_t side = periods_[direction];
  const int64_t begin = round_up(ranges_[direction].begin + ranges_[direction].size() / 4, side);
  if (begin + side > ranges_[direction].end) return 0;
  const Slice probe = slice(direction, {0, begin, begin + side, all}, 1);
  int64_t widest = side;
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    const ValueId value = slots_[slot].value;
    const int64_t extent = extent_along(graph_.values[value].type.shape, axes_.values[value][direction]);
    if (probe.needed[slot].size() < extent) widest = std::max(widest, probe.needed[slot].size() * all / extent);
  }
  return (widest - side) / 2;
}

// The outermost tiles reach to the ends of the axis, since other results' parts may stand out a little.
Mesh Tiling::mesh(const Counts& tile_shape) const {
  Mesh result;
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    Edges& edges = result.edges[direction] = {0};
    const auto [begin, end] = ranges_[direction];
    for (int64_t edge = begin + tile_shape[direction]; edge < end; edge += tile_shape[direction]) edges.push_back(edge);
    edges.push_back(whole_[direction]);
  }
  return result;
}

int64_t Tiling::factor_of(const Slot& slot, int direction) const {
  const NodeSpace& maker = space(slot.place);
  const int own = axes_.values[slot.value][direction];
  const int axis = maker.axes[direction];
  if (own == kNoAxis || axis == kNoAxis || maker.domain.outputs[slot.output][own] != axis) return 0;
  return graph_.values[slot.value].type.shape[own] / maker.domain.extents[axis];
}

// A part that is one position thick in every other direction.
Region Tiling::line(int place, int direction, Range range) const {
  Region part(space(place).domain.extents.size(), {0, 1});
  part[space(place).axes[direction]] = range;
  return part;
}

Slice Tiling::slice(int direction, const Edges& edges, int64_t position) const {
  Slice result{std::vector<Range>(size()), std::vector<Range>(size()), std::vector<Range>(used_slots_.size()),
               std::vector<Range>(slots_.size())};
  for (int place = size() - 1; place >= 0; --place) {
    const NodeSpace& own = space(place);
    const int axis = own.axes[direction];
    const int64_t extent = extent_along(own.domain.extents, axis);
    if (std::ranges::count(own.domain.extents, 0) > 0) continue;
    if (!parts_[place].empty()) {
      // A node with no axis in the direction belongs to the first tiles.
      result.owned[place] = axis == kNoAxis ? Range{0, position == 0 ? 1 : 0}
                                            : intersect(cut(edges, position, extent), parts_[place][axis]);
    }
    Range& computed = result.computed[place] = result.owned[place];
    for (int output = 0; output < std::ssize(node(place).outputs); ++output) {
      const int slot = output_slot(place, output);
      const Range needed = result.needed[slot];
      if (!slots_[slot].is_made || needed.empty()) continue;
      const int64_t factor = factor_of(slots_[slot], direction);
      computed = hull(computed, factor == 0 ? Range{0, extent}
                                            : Range{floor_div(needed.begin, factor), ceil_div(needed.end, factor)});
    }
    if (computed.empty()) continue;
    const Region part = axis == kNoAxis ? Region() : line(place, direction, computed);
    for (int input = 0; input < std::ssize(node(place).inputs); ++input) {
      const ValueId value = node(place).inputs[input];
      const int along = axes_.values[value][direction];
      const bool is_cut = along != kNoAxis && !axes_.gathers(graph_, pass_.nodes[place], input, direction);
      const Range read =
          is_cut ? own.reads(input, part)[along] : Range{0, extent_along(graph_.values[value].type.shape, along)};
      result.reads[use_of(place, input)] = read;
      Range& needed = result.needed[input_slot(place, input)];
      needed = hull(needed, read);
    }
  }
  return result;
}

Shape Tiling::form(int direction, const Slice& slice) const {
  Shape form;
  const auto add = [&](Range range, int64_t origin) {
    form.insert(form.end(), {range.size(), range.empty() ? 0 : range.begin - origin});
  };
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    const Slot& about = slots_[slot];
    const Range needed = slice.needed[slot];
    add(needed, about.is_made ? slice.computed[about.place].begin * factor_of(about, direction) : needed.begin);
  }
  const auto add_reads = [&](int place, Range range) {
    const NodeSpace& own = space(place);
    const Region part = line(place, direction, range);
    std::vector<Region> reads;
    for (int input = 0; input < std::ssize(node(place).inputs); ++input) {
      const ValueId value = node(place).inputs[input];
      const ValueKind kind = graph_.values[value].kind;
      const Region& read = reads.emplace_back(own.reads(input, part));
      for (int axis = 0; axis < std::ssize(read); ++axis) {
        if (own.domain.inputs[input][axis] != own.axes[direction]) continue;
        // Weights are read where they lie, and all else from a buffer that begins at what is needed of it.
        const bool lies_whole = kind == ValueKind::variable || kind == ValueKind::constant;
        const int64_t held = axis == axes_.values[value][direction] ? slice.needed[input_slot(place, input)].begin : 0;
        add(read[axis], lies_whole ? read[axis].begin : held);
      }
    }
    std::ranges::copy(own.op->local_form(part, reads), std::back_inserter(form));
  };
  for (int place = 0; place < size(); ++place) {
    const Range owned = slice.owned[place];
    const Range computed = slice.computed[place];
    add(computed, computed.begin);
    add(owned, computed.begin);
    if (space(place).axes[direction] == kNoAxis || computed.empty()) continue;
    add_reads(place, computed);
    if (!owned.empty() && owned != computed) add_reads(place, owned);
  }
  return form;
}

std::optional<Region> Tiling::box(const Tile& tile, int place, std::vector<Range> Slice::* ranges) const {
  Region part = whole(space(place).domain.extents);
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    const Range range = (tile[direction]->*ranges)[place];
    if (range.empty()) return std::nullopt;
    if (const int axis = space(place).axes[direction]; axis != kNoAxis) part[axis] = range;
  }
  return part;
}

std::optional<Region> Tiling::needed(const Tile& tile, int slot) const {
  const ValueId value = slots_[slot].value;
  Region region = whole(graph_.values[value].type.shape);
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    const Range range = tile[direction]->needed[slot];
    if (range.empty()) return std::nullopt;
    if (const int axis = axes_.values[value][direction]; axis != kNoAxis) region[axis] = range;
  }
  return is_empty(region) ? std::nullopt : std::optional(region);
}

std::vector<std::optional<Region>> Tiling::needed_in_all() const {
  std::array<Slice, kDirectionCount> slices;
  Tile tile{};
  for (int direction = 0; direction < kDirectionCount; ++direction)
    tile[direction] = &(slices[direction] = slice(direction, {0, 1}, 0));
  std::vector<std::optional<Region>> regions;
  for (int slot = 0; slot < std::ssize(slots_); ++slot) regions.push_back(needed(tile, slot));
  return regions;
}

}  // namespace ortrain
