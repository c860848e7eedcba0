// What each node of a pass computes for each tile, so that tiles have exact margins and no seams.
#pragma once

#include <map>

#include "compiler/program/program.h"
#include "compiler/split/passes.h"

namespace ortrain {

// The passes of a graph, and where values wait between them.
struct Staging {
  std::vector<Pass> passes;
  std::vector<bool> stored;   // By value: results that are kept whole, other than sums.
  std::vector<Tier> tiers;    // By value.
  std::vector<int64_t> room;  // By device: what its tiles may take.
};

// Every node by itself and whole, with every value on its device.
Staging in_core(const Graph& graph);

// A pass along one direction, for all the tiles at one position in it. What has no axis there has the range [0, 1), or
// an empty one. Ops treat their axes independently, so a mesh has few slices however many tiles it has.
struct Slice {
  // By place in the pass: what the tile answers for of a node's results, and all that it computes of the node.
  std::vector<Range> owned;
  std::vector<Range> computed;
  std::vector<Range> reads;   // By use: see Tiling::use_of().
  std::vector<Range> needed;  // By slot: all that is read of a value.
};

using Tile = std::array<const Slice*, kDirectionCount>;

// A pass on one device.
class Tiling {
 public:
  Tiling(const Graph& graph, const GraphAxes& axes, const Placement& placement, const Pass& pass, int device);

  const Graph& graph() const { return graph_; }
  const GraphAxes& axes() const { return axes_; }
  int size() const { return static_cast<int>(pass_.nodes.size()); }
  const Node& node(int place) const { return graph_.nodes[pass_.nodes[place]]; }
  const NodeSpace& space(int place) const { return axes_.nodes[pass_.nodes[place]]; }

  // The values that the pass touches have slots.
  struct Slot {
    ValueId value = kNoValue;
    int place = -1;  // Of the node that has it as an output, if any.
    int output = 0;
    bool is_made = false;  // Its readers take it from that node. A sum is only complete after the pass.
    bool is_result = false;
    int last_reader = -1;
  };
  const std::vector<Slot>& slots() const { return slots_; }
  int slot_of(ValueId value) const { return slot_of_.at(value); }
  int input_slot(int place, int input) const { return used_slots_[use_of(place, input)]; }
  int output_slot(int place, int output) const { return input_slot(place, std::ssize(node(place).inputs) + output); }
  // Numbers the operands of all the nodes in turn.
  int use_of(int place, int input) const { return first_uses_[place] + input; }
  // Whether each tile reads its own box of the value from the feed.
  bool is_fed(ValueId value) const;

  bool has_work() const { return has_work_; }
  // The device's part of a node that has results.
  const Region& part(int place) const { return parts_[place]; }

  // Tiles are measured on the longest result in each direction: these are the extents of the device's part of it, and
  // the steps at which windows and strides repeat.
  Counts extents() const;
  const Counts& periods() const { return periods_; }
  // How far beyond a tile the pass reads on either side, in the same measure. What it needs whole does not count.
  int64_t margin(int direction) const;
  Mesh mesh(const Counts& tile_shape) const;

  Slice slice(int direction, const Edges& edges, int64_t position) const;
  // Tiles whose slices have equal forms can run the same kernels on the same buffers.
  Shape form(int direction, const Slice& slice) const;

  // Empty or absent where there is nothing.
  std::optional<Region> owned(const Tile& tile, int place) const { return box(tile, place, &Slice::owned); }
  std::optional<Region> computed(const Tile& tile, int place) const { return box(tile, place, &Slice::computed); }
  std::optional<Region> needed(const Tile& tile, int slot) const;
  // By slot: what all the tiles together read.
  std::vector<std::optional<Region>> needed_in_all() const;

 private:
  int add_slot(ValueId value);
  void measure();
  std::optional<Region> box(const Tile& tile, int place, std::vector<Range> Slice::* ranges) const;
  // How many positions of a made value lie at each of its node's, or 0 if the two do not run together.
  int64_t factor_of(const Slot& slot, int direction) const;
  Region line(int place, int direction, Range range) const;

  const Graph& graph_;
  const GraphAxes& axes_;
  const Pass& pass_;
  std::vector<Slot> slots_;
  std::map<ValueId, int> slot_of_;
  std::vector<int> first_uses_;  // By place.
  std::vector<int> used_slots_;  // By use.
  std::vector<Region> parts_;    // No axes for a node with no results.
  bool has_work_ = false;
  Counts whole_ = kUncut;
  std::array<Range, kDirectionCount> ranges_{{{0, 1}, {0, 1}, {0, 1}, {0, 1}}};
  Counts periods_ = kUncut;
};

}  // namespace ortrain
