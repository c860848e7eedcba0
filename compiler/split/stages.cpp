#include "compiler/split/stages.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/units.h"

namespace ortrain {
namespace {

// Convolution kernels work in tiles of this many rows, anchored at row 0.
constexpr int64_t kTileRows = 4;

int64_t extent_in(const NodeSpace& space, const Region& part, int direction) {
  return space.axes[direction] == kNoAxis ? 1 : part[space.axes[direction]].size();
}

void cut(Region& part, int axis, int64_t index, int64_t count, int64_t multiple) {
  if (axis == kNoAxis) return;
  const Range all = part[axis];
  if (all.size() < 4 * multiple * count) multiple = 1;
  const auto edge = [&](int64_t i) {
    return i == count ? all.end : std::max(all.begin, (all.begin + all.size() * i / count) / multiple * multiple);
  };
  part[axis] = {edge(index), edge(index + 1)};
}

// Deals nodes into stages in their order. Small nodes slip before the open stage, or wait until after it.
class StageBuilder {
 public:
  StageBuilder(const Graph& graph, const GraphAxes& axes) : graph_(graph), axes_(axes) {}

  std::vector<Stage> build() && {
    for (int index = 0; index < std::ssize(graph_.nodes); ++index) {
      if (is_large(index)) {
        if (!can_join(index)) close();
        join(index);
      } else if (reads_any(index, [&](ValueId v) { return made_.contains(v) || later_.contains(v); })) {
        waiting_.push_back(index);
        later_.insert(graph_.nodes[index].outputs.begin(), graph_.nodes[index].outputs.end());
      } else {
        stages_.push_back({{index}});
      }
    }
    close();
    return std::move(stages_);
  }

 private:
  bool has(int index, int direction) const { return axes_.nodes[index].axes[direction] != kNoAxis; }

  bool is_large(int index) const {
    // In a model of images, what has samples but no rows is statistics.
    const bool has_images =
        std::ranges::any_of(axes_.nodes, [](const NodeSpace& s) { return s.axes[kRows] != kNoAxis; });
    return has(index, has_images ? kRows : kSamples);
  }

  template <typename Predicate>
  bool reads_any(int index, const Predicate& predicate) const {
    return std::ranges::any_of(graph_.nodes[index].inputs, predicate);
  }

  bool follows_expensive(int index) const {
    return reads_any(index, [&](ValueId v) { return made_.contains(v) && made_.at(v); });
  }

  bool can_join(int index) const {
    if (open_.empty()) return true;
    const Node& node = graph_.nodes[index];
    for (int input = 0; input < std::ssize(node.inputs); ++input) {
      const bool gathers = axes_.gathers(graph_, index, input, kSamples) || axes_.gathers(graph_, index, input, kRows);
      if (later_.contains(node.inputs[input]) || (made_.contains(node.inputs[input]) && gathers)) return false;
    }
    const bool is_connected = reads_any(index, [&](ValueId v) { return touched_.contains(v); });
    return is_connected && has(index, kSamples) == has(open_[0], kSamples) &&
           (node.op->is_cheap() || !follows_expensive(index));
  }

  void join(int index) {
    const Node& node = graph_.nodes[index];
    const bool expensive = !node.op->is_cheap() || follows_expensive(index);
    // A reducing node computes exactly its own piece, or rows would count twice: nothing can widen it.
    const bool reduces = axes_.nodes[index].reduces(kSamples) || axes_.nodes[index].reduces(kRows);
    for (ValueId output : node.outputs) {
      reduces ? void(later_.insert(output)) : void(made_[output] = expensive);
      touched_.insert(output);
    }
    for (ValueId input : node.inputs) {
      if (axes_.values[input][kRows] != kNoAxis) touched_.insert(input);
    }
    open_.push_back(index);
  }

  void close() {
    if (!open_.empty()) stages_.push_back({open_});
    for (int index : waiting_) stages_.push_back({{index}});
    open_.clear();
    waiting_.clear();
    made_.clear();
    later_.clear();
    touched_.clear();
  }

  const Graph& graph_;
  const GraphAxes& axes_;
  std::vector<Stage> stages_;
  std::vector<int> open_;
  std::vector<int> waiting_;
  std::map<ValueId, bool> made_;  // Readable within the open stage, and whether an expensive op went into it.
  std::set<ValueId> later_;       // Complete only after it.
  std::set<ValueId> touched_;
};

}  // namespace

Staging one_node_a_stage(const Graph& graph) {
  Staging staging{.tiers = std::vector(graph.values.size(), Tier::device)};
  for (int index = 0; index < std::ssize(graph.nodes); ++index) staging.stages.push_back({{index}});
  return staging;
}

Staging longest_stages(const Graph& graph, const GraphAxes& axes) {
  return {StageBuilder(graph, axes).build(), std::vector(graph.values.size(), Tier::device)};
}

std::vector<bool> stored_values(const Graph& graph, const std::vector<Stage>& stages) {
  const Uses uses(graph);
  std::vector<bool> stored(graph.values.size());
  for (const Stage& stage : stages) {
    const auto is_outside = [&](int node) { return std::ranges::count(stage.nodes, node) == 0; };
    for (int node : stage.nodes) {
      for (ValueId value : graph.nodes[node].outputs) {
        stored[value] = uses.escapes[value] || std::ranges::any_of(uses.consumers[value], is_outside);
      }
    }
  }
  return stored;
}

int64_t most_pieces(const NodeSpace& space, const Region& part) {
  return extent_in(space, part, kSamples) * extent_in(space, part, kRows);
}

std::vector<Piece> cut_into_pieces(const Graph& graph, const GraphAxes& axes, const Stage& stage,
                                   const std::vector<Region>& parts, const std::vector<bool>& stored) {
  const int64_t samples = extent_in(axes.nodes[stage.nodes[0]], parts[0], kSamples);
  const int64_t chunks = std::clamp<int64_t>(samples, 1, stage.pieces);
  const int64_t bands = axes.nodes[stage.nodes[0]].axes[kRows] == kNoAxis ? 1 : ceil_div(stage.pieces, chunks);
  std::vector<Piece> pieces;
  for (int64_t index = 0; index < chunks * bands; ++index) {
    Piece piece;
    for (size_t i = 0; i < stage.nodes.size(); ++i) {
      const NodeSpace& space = axes.nodes[stage.nodes[i]];
      Region part = parts[i];
      cut(part, space.axes[kSamples], index / bands, chunks, 1);
      cut(part, space.axes[kRows], index % bands, bands, kTileRows);
      const bool is_stored =
          std::ranges::any_of(graph.nodes[stage.nodes[i]].outputs, [&](ValueId v) -> bool { return stored[v]; });
      piece.owned.push_back(is_stored && !is_empty(part) ? Part(part) : std::nullopt);
    }
    piece.computed = piece.owned;
    widen_to_needs(graph, axes, stage.nodes, piece.computed);
    if (std::ranges::any_of(piece.computed, &Part::has_value)) pieces.push_back(std::move(piece));
  }
  return pieces;
}

std::vector<Region> interior_first(const NodeSpace& space, const Region& part,
                                   const std::function<bool(const Region&)>& is_local) {
  const int rows = space.axes[kRows];
  if (rows == kNoAxis || space.op->is_view() || is_local(part)) return {part};

  // Each piece handles all of the weights again, so a sample's rows must far outweigh them.
  const int64_t samples = extent_in(space, part, kSamples);
  int64_t split_bytes = 0;
  int64_t whole_bytes = 0;
  const auto weigh = [&](const TensorType& type, const Region& region) {
    (region == whole(type.shape) ? whole_bytes : split_bytes) += element_count(region) * size_of(type.dtype);
  };
  for (int i = 0; i < std::ssize(space.signature.inputs); ++i) weigh(space.signature.inputs[i], space.reads(i, part));
  for (int i = 0; i < std::ssize(space.signature.outputs); ++i)
    weigh(space.signature.outputs[i], space.writes(i, part));
  if (split_bytes / samples < std::max(4 * kMiB, 32 * whole_bytes)) return {part};

  const Range all = part[rows];
  const auto with_rows = [&](Region region, Range range) {
    region[rows] = range;
    return region;
  };
  const int64_t middle = (all.begin + all.end) / 2;
  Range inner = all;
  while (inner.begin < middle && !is_local(with_rows(part, {inner.begin, middle}))) {
    inner.begin = round_up(inner.begin + 1, kTileRows);
  }
  while (inner.end > middle && !is_local(with_rows(part, {middle, inner.end}))) {
    inner.end = (inner.end - 1) / kTileRows * kTileRows;
  }
  if (2 * inner.size() < all.size() || inner == all) return {part};

  std::vector<Region> pieces;
  for (Range range : {inner, Range{all.begin, inner.begin}, Range{inner.end, all.end}}) {
    for (int64_t sample = 0; sample < samples && !range.empty(); ++sample) {
      pieces.push_back(with_rows(part, range));
      cut(pieces.back(), space.axes[kSamples], sample, samples, 1);
    }
  }
  return pieces;
}

}  // namespace ortrain
