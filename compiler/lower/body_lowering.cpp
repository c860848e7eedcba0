#include "compiler/lower/body_lowering.h"

#include <algorithm>
#include <set>

#include "compiler/lower/node_lowering.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

using Slices = std::array<std::vector<Slice>, kDirectionCount>;
using Positions = std::array<const std::vector<int64_t>*, kDirectionCount>;
// Where some box lies for a tile.
using Finder = std::function<Region(const Tile&)>;

// Emits the work of the first tile of a class, and notes how each box moves for the others.
class BodyLowering {
 public:
  BodyLowering(const Tiling& tiling, const Surroundings& surroundings, const Slices& slices, const Positions& positions,
               ProgramBuilder builder)
      : tiling_(tiling),
        graph_(tiling.graph()),
        surroundings_(surroundings),
        slices_(slices),
        positions_(positions),
        builder_(std::move(builder)),
        at_hand_(tiling.slots().size()) {
    for (int direction = 0; direction < kDirectionCount; ++direction)
      tile_[direction] = &slices[direction][positions[direction]->front()];
  }

  Body run() && {
    for (int place = 0; place < tiling_.size(); ++place) {
      if (tiling_.computed(tile_, place)) compute(place);
    }
    body_.program = std::move(builder_.program());
    lay_out(body_);
    return std::move(body_);
  }

 private:
  using PartOf = std::optional<Region> (Tiling::*)(const Tile&, int) const;

  Operand operand(ValueId value, const Region& region) const {
    return {graph_.dtype(value), graph_.shape(value), region};
  }

  Finder reading(int place, PartOf part_of, int input) const {
    return [=, this](const Tile& tile) { return tiling_.space(place).reads(input, *(tiling_.*part_of)(tile, place)); };
  }

  Finder writing(int place, PartOf part_of, int output) const {
    return
        [=, this](const Tile& tile) { return tiling_.space(place).writes(output, *(tiling_.*part_of)(tile, place)); };
  }

  Motion follow(const Finder& find) const {
    Motion motion{find(tile_)};
    for (int direction = 0; direction < kDirectionCount; ++direction) {
      std::map<int, std::vector<int64_t>> shifts;
      Tile tile = tile_;
      for (auto position = positions_[direction]->begin() + 1; position < positions_[direction]->end(); ++position) {
        tile[direction] = &slices_[direction][*position];
        const Region box = find(tile);
        for (int axis = 0; axis < std::ssize(box); ++axis) {
          check(box[axis].size() == motion.first[axis].size(), "tiles of one class differ at '{}'", builder_.layer);
          if (box[axis] == motion.first[axis]) continue;
          shifts.try_emplace(axis, slices_[direction].size()).first->second[*position] =
              box[axis].begin - motion.first[axis].begin;
        }
      }
      for (auto& [axis, along] : shifts) motion.tracks.push_back({axis, direction, std::move(along)});
    }
    return motion;
  }

  // An operand in the device's memory, as it lies for each tile.
  struct Aliased {
    Fragment all;
    Region box;
    std::optional<Fragment> view;  // The box, if a kernel can take it where it lies.
  };

  Aliased alias(int index, const Finder& find) {
    const Operand& held = surroundings_.operands[index].operand;
    Region box = find(tile_);
    Fragment all = builder_.allocate_given(held, 0);
    body_.aliases.push_back({all.span.buffer, index, box == held.region ? Motion{box} : follow(find)});
    const Motion& motion = body_.aliases.back().motion;
    const Shape strides = packed_strides(held.shape());
    const bool stays_aligned = std::ranges::all_of(motion.tracks, [&](const Motion::Track& track) {
      return std::ranges::all_of(track.shifts, [&](int64_t shift) {
        return shift * strides[track.axis] * size_of(held.dtype) % kOperandAlignment == 0;
      });
    });
    std::optional<Fragment> view = stays_aligned ? all.operand_view(box) : std::nullopt;
    return {std::move(all), std::move(box), std::move(view)};
  }

  Fragment copied(const Region& box, const Fragment& source) {
    const Operand part{source.operand.dtype, source.operand.whole, box};
    Fragment copy = builder_.allocate(part, 0, BufferRole::communication);
    builder_.copy_box(box, copy, source);
    return copy;
  }

  Fragment load(int slot) {
    const ValueId value = tiling_.slots()[slot].value;
    const Motion motion = follow([&](const Tile& tile) { return *tiling_.needed(tile, slot); });
    Fragment target = builder_.allocate_given(operand(value, motion.first), 0);
    const int source = tiling_.is_fed(value) ? TileTransfer::kFeed : surroundings_.read.at(value);
    body_.loads.push_back({source, graph_.values[value].name, graph_.dtype(value), motion, target.span});
    return target;
  }

  Fragment input_for(ValueId value, const Finder& find) {
    const Region box = find(tile_);
    if (is_empty(box)) return {operand(value, box), {}};
    const int slot = tiling_.slot_of(value);
    if (!tiling_.slots()[slot].is_made && !at_hand_[slot]) {
      const auto read = surroundings_.read.find(value);
      if (read != surroundings_.read.end() && surroundings_.operands[read->second].tier == Tier::device) {
        Aliased source = alias(read->second, find);
        return source.view ? std::move(*source.view) : copied(box, source.all);
      }
      at_hand_[slot] = load(slot);
    }
    check(at_hand_[slot] && contains(at_hand_[slot]->region(), box), "a tile of '{}' lacks its margin", builder_.layer);
    std::optional<Fragment> view = at_hand_[slot]->operand_view(box);
    return view ? std::move(*view) : copied(box, *at_hand_[slot]);
  }

  // The places that take the box that the tile owns of a result, if that is no sum.
  std::vector<Aliased> targets_for(int place, int output) {
    const ValueId value = tiling_.node(place).outputs[output];
    const Finder find = writing(place, &Tiling::owned, output);
    const Region box = find(tile_);
    std::vector<Aliased> targets;
    std::vector<std::pair<int, std::string>> stores;
    if (const auto home = surroundings_.written.find(value); home != surroundings_.written.end()) {
      surroundings_.operands[home->second].tier == Tier::device ? targets.push_back(alias(home->second, find))
                                                                : void(stores.emplace_back(home->second, ""));
    }
    for (auto [name, end] = surroundings_.delivered.equal_range(value); name != end; ++name)
      stores.emplace_back(TileTransfer::kFeed, name->second);
    if (stores.empty()) return targets;
    const Fragment source = builder_.allocate_persistent(operand(value, box), 0, role_of(tiling_.node(place)));
    for (const auto& [target, name] : stores)
      body_.stores.push_back({target, name, graph_.dtype(value), follow(find), source.span});
    targets.push_back({source, box, source});
    return targets;
  }

  void accumulate(int place, int output, const Fragment& part) {
    const ValueId value = tiling_.node(place).outputs[output];
    const Aliased sum = alias(surroundings_.written.at(value), writing(place, &Tiling::owned, output));
    const Fragment total = sum.view ? *sum.view : copied(sum.box, sum.all);
    builder_.combine(tiling_.space(place).op->combiner(), total, part);
    if (!sum.view) builder_.copy_box(sum.box, sum.all, total);
  }

  // Runs the node on a part. An output goes to the fragment that is given for it, if any.
  std::vector<Fragment> launch(int place, PartOf part_of, const std::map<int, Fragment>& given) {
    const Node& node = tiling_.node(place);
    std::vector<Fragment> inputs;
    inputs.reserve(node.inputs.size());
    for (int i = 0; i < std::ssize(node.inputs); ++i)
      inputs.push_back(input_for(node.inputs[i], reading(place, part_of, i)));
    std::vector<Fragment> outputs;
    for (int i = 0; i < std::ssize(node.outputs); ++i) {
      const Operand written = operand(node.outputs[i], writing(place, part_of, i)(tile_));
      if (node.op->is_view()) return {{written, inputs[0].span}};
      outputs.push_back(given.contains(i) ? given.at(i) : builder_.allocate(written, 0, role_of(node)));
    }
    launch_part(builder_, 0, tiling_.space(place), *(tiling_.*part_of)(tile_, place), inputs, outputs);
    if (!node.op->depends_on_position()) return outputs;

    const Kernel* planned = builder_.program().instructions.back().as<Launch>()->kernel.get();
    MovingKernel& moving =
        body_.moving.emplace_back(MovingKernel{planned, builder_.request_for(node.op, inputs, outputs)});
    for (int i = 0; i < std::ssize(inputs); ++i) moving.inputs.push_back(follow(reading(place, part_of, i)));
    for (int i = 0; i < std::ssize(outputs); ++i) moving.outputs.push_back(follow(writing(place, part_of, i)));
    return outputs;
  }

  void compute(int place) {
    const Node& node = tiling_.node(place);
    builder_.layer = node.layer;
    const std::optional<Region> owned = tiling_.owned(tile_, place);
    const bool has_margin = owned != tiling_.computed(tile_, place);
    std::vector<int> sums;
    std::map<int, std::vector<Aliased>> targets;
    std::map<int, Fragment> given;
    for (int output = 0; owned && output < std::ssize(node.outputs); ++output) {
      const Tiling::Slot& slot = tiling_.slots()[tiling_.slot_of(node.outputs[output])];
      if (!slot.is_result || graph_.bytes(slot.value) == 0) continue;
      if (!slot.is_made) {
        sums.push_back(output);
        continue;
      }
      for (const Aliased& target : targets[output] = targets_for(place, output)) {
        if (target.view && !has_margin) given[output] = *target.view;
      }
    }
    const std::vector<Fragment> results = launch(place, &Tiling::computed, given);
    for (int output = 0; output < std::ssize(results); ++output) {
      at_hand_[tiling_.slot_of(node.outputs[output])] = results[output];
      if (tiling_.space(place).is_sum(output)) at_hand_[tiling_.slot_of(node.outputs[output])].reset();
      for (const Aliased& target : targets[output]) {
        if (target.all.span.buffer != results[output].span.buffer)
          builder_.copy_box(target.box, target.all, results[output]);
      }
    }
    if (sums.empty()) return;
    // A margin belongs to other tiles, and must not count twice.
    const std::vector<Fragment> parts = has_margin ? launch(place, &Tiling::owned, {}) : results;
    for (int output : sums) accumulate(place, output, parts[output]);
  }

  const Tiling& tiling_;
  const Graph& graph_;
  const Surroundings& surroundings_;
  const Slices& slices_;
  const Positions& positions_;
  ProgramBuilder builder_;
  Tile tile_{};
  std::vector<std::optional<Fragment>> at_hand_;  // By slot.
  Body body_;
};

Blocks blocks_of(const Tiling& tiling, const Slices& slices, ValueId value, const Region& region) {
  const Tiling::Slot& slot = tiling.slots()[tiling.slot_of(value)];
  const NodeSpace& space = tiling.space(slot.place);
  Blocks blocks;
  for (size_t axis = 0; axis < region.size(); ++axis) {
    std::set edges{region[axis].begin, region[axis].end};
    const int link = space.domain.outputs[slot.output][axis];
    const auto direction = std::ranges::find(space.axes, link) - space.axes.begin();
    for (size_t i = 0; link != kNoAxis && direction < kDirectionCount && i < slices[direction].size(); ++i) {
      const Range owned = slices[direction][i].owned[slot.place];
      const int64_t factor = space.signature.outputs[slot.output].shape[axis] / space.domain.extents[link];
      if (!owned.empty()) edges.insert({owned.begin * factor, owned.end * factor});
    }
    blocks.emplace_back(edges.begin(), edges.end());
  }
  return blocks;
}

}  // namespace

Tiles lower_tiles(const Tiling& tiling, const Counts& tile_shape, const Surroundings& surroundings,
                  const ProgramBuilder& outer, int device, int64_t workspace_limit) {
  Tiles tiles{.classes = {}, .operands = surroundings.operands, .shape = tile_shape};
  const Mesh mesh = tiling.mesh(tile_shape);
  Slices slices;
  for (int direction = 0; direction < kDirectionCount; ++direction) {
    std::map<Shape, size_t> class_of;
    for (int64_t position = 0; position < mesh.counts()[direction]; ++position) {
      const Slice& slice = slices[direction].emplace_back(tiling.slice(direction, mesh.edges[direction], position));
      const Shape form = mesh.counts()[direction] > 1 ? tiling.form(direction, slice) : Shape();
      const auto [entry, is_new] = class_of.try_emplace(form, class_of.size());
      if (is_new) tiles.classes[direction].emplace_back();
      tiles.classes[direction][entry->second].push_back(position);
    }
  }
  for (int64_t number = 0; number < cell_count(tiles.class_counts()); ++number) {
    const Cell kind = cell_at(tiles.class_counts(), number);
    Positions positions{};
    for (int direction = 0; direction < kDirectionCount; ++direction)
      positions[direction] = &tiles.classes[direction][kind[direction]];
    tiles.bodies.push_back(
        BodyLowering(tiling, surroundings, slices, positions, outer.for_body(device, workspace_limit)).run());
  }
  for (const auto& [value, index] : surroundings.written) {
    LoopOperand& home = tiles.operands[index];
    if (home.tier != Tier::device) home.blocks = blocks_of(tiling, slices, value, home.operand.region);
  }
  return tiles;
}

}  // namespace ortrain
