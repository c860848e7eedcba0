#include "compiler/lower/loop_lowering.h"

#include <algorithm>

#include "compiler/lower/body_lowering.h"
#include "compiler/lower/node_lowering.h"
#include "compiler/program/input_fills.h"
#include "compiler/split/tile_choice.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

// Sums this small, such as a loss or the counts of a metric, are carried in double, or thousands of tiles would blur
// them.
constexpr int64_t kMostCarriedInDouble = 256;
// Each slab that passes between devices is a few instructions, so a small room must not make millions of them.
constexpr int64_t kMostSlabs = 1024;

class LoopLowering {
 public:
  LoopLowering(const LoweringContext& context, const Pass& pass, const Reaches& reaches)
      : context_(context),
        graph_(context.graph),
        builder_(context.builder),
        storage_(context.storage),
        pass_(pass),
        reaches_(reaches) {}

  // The loops stand together, so that the devices run them side by side.
  void run() {
    const std::string& first = graph_.nodes[pass_.nodes.front()].layer;
    const std::string& last = graph_.nodes[pass_.nodes.back()].layer;
    builder_.layer = first == last && pass_.nodes.size() <= 4
                         ? last
                         : text("{} nodes from {} to {}", pass_.nodes.size(), first, last);
    std::vector<Work> works;
    for (const Share& share : context_.placement.shares[pass_.nodes.back()]) {
      Tiling tiling(graph_, context_.axes, context_.placement, pass_, share.device);
      if (tiling.has_work()) works.push_back({share.device, std::move(tiling)});
    }
    Assembly assembly;
    for (Work& work : works) add_operands(work, assembly);
    storage_.finish(assembly);
    for (Work& work : works) {
      for (ValueId result : pass_.results) add_result(work, result);
    }
    for (Work& work : works) emit(work);
    for (ValueId result : pass_.results) {
      if (context_.staging.stored[result]) {
        share_margins(result);
      } else if (homes_.contains(result)) {
        publish_sum(result);
      }
    }
  }

 private:
  struct Work {
    int device = 0;
    Tiling tiling;
    Surroundings surroundings;
    std::vector<std::pair<Span, Access>> spans;
  };

  int add(Work& work, const Fragment& fragment, Access access) {
    work.surroundings.operands.push_back({fragment.operand, builder_.tier_of(fragment), fragment.blocks});
    work.spans.emplace_back(fragment.span, access);
    return static_cast<int>(work.spans.size()) - 1;
  }

  void add_operands(Work& work, Assembly& assembly) {
    const std::vector<std::optional<Region>> needed = work.tiling.needed_in_all();
    for (size_t slot = 0; slot < needed.size(); ++slot) {
      const ValueId value = work.tiling.slots()[slot].value;
      if (!needed[slot] || work.tiling.slots()[slot].is_made || work.tiling.is_fed(value)) continue;
      const auto device_of = [&](const Fragment& fragment) { return builder_.device_of(fragment); };
      const Fragment fragment = context_.staging.stored[value]
                                    ? *std::ranges::find(storage_.fragments(value), work.device, device_of)
                                    : storage_.fetch(value, *needed[slot], work.device, true, assembly);
      work.surroundings.read[value] = add(work, fragment, Access::read);
    }
  }

  void add_result(Work& work, ValueId value) {
    const Tiling::Slot& slot = work.tiling.slots()[work.tiling.slot_of(value)];
    const NodeSpace& space = work.tiling.space(slot.place);
    const Region& part = work.tiling.part(slot.place);
    if (part.empty() || graph_.bytes(value) == 0) return;
    Operand own = storage_.operand(value, space.writes(slot.output, part));
    const BufferRole role = role_of(work.tiling.node(slot.place));
    if (!slot.is_made) {
      if (own.size() <= kMostCarriedInDouble) own.dtype = DType::f64;
      const Fragment& total = homes_[value][work.device] = builder_.allocate(own, work.device, role);
      builder_.fill_with_identity(space.op->combiner(), total);
      work.surroundings.written[value] = add(work, total, Access::update);
      return;
    }
    // Of replicas, the first stands for all.
    std::map<int, Region>& owners = owned_[value];
    const bool is_first = std::ranges::none_of(owners, [&](const auto& other) { return other.second == own.region; });
    if (is_first) owners[work.device] = own.region;
    if (context_.staging.stored[value]) {
      const Fragment& home = homes_[value][work.device] = allocate_home(value, work.device, own.region);
      work.surroundings.written[value] = add(work, home, Access::write);
      written_[value][work.device] = own.region;
      return;
    }
    for (const Output& output : graph_.outputs) {
      if (is_first && output.value == value) work.surroundings.delivered.emplace(value, output.name);
    }
  }

  Fragment allocate_home(ValueId value, int device, Region region) {
    const auto reach = reaches_.find(value);
    if (reach != reaches_.end() && reach->second.contains(device))
      region = bounding_box(region, reach->second.at(device));
    return builder_.allocate(storage_.operand(value, region), device,
                             role_of(graph_.nodes[context_.uses.producer[value]]), context_.staging.tiers[value]);
  }

  // The estimate knows nothing of kernels' workspaces or of gaps, so tiles shrink until the compiled ones fit.
  Tiles fitting_tiles(const Work& work) const {
    const auto room = static_cast<double>(context_.staging.room[work.device]);
    const DeviceInfo& device = builder_.device(work.device);
    const auto compile = [&](const TileChoice& choice) {
      return lower_tiles(work.tiling, choice.shape, work.surroundings, builder_, work.device, frugal_workspace(room));
    };
    TileChoice choice = choose_tiles(work.tiling, context_.staging, device, kTileShareOfRoom * room);
    Tiles tiles = compile(choice);
    while (tiles.workspace_bytes() > context_.staging.room[work.device]) {
      const auto bytes = static_cast<double>(tiles.workspace_bytes());
      const double share = std::min(0.95 * room / bytes, 0.8);
      const TileChoice smaller = choose_tiles(work.tiling, context_.staging, device, share * choice.bytes);
      if (smaller.shape == choice.shape) break;
      Tiles other = compile(smaller);
      // What is left is the kernels' own, which smaller tiles would only pay for in time.
      if (other.workspace_bytes() > std::max(room, 0.95 * bytes)) break;
      choice = smaller;
      tiles = std::move(other);
    }
    return tiles;
  }

  void emit(Work& work) {
    Tiles tiles = fitting_tiles(work);
    for (const auto& [value, index] : work.surroundings.written)
      homes_[value][work.device].blocks = tiles.operands[index].blocks;
    builder_.loop(work.device, std::move(work.spans), std::move(tiles));
  }

  void publish_sum(ValueId value) {
    const int node = context_.uses.producer[value];
    for (auto& [device, total] : homes_[value]) {
      if (total.operand.dtype == graph_.dtype(value)) continue;
      const Fragment rounded =
          builder_.allocate(storage_.operand(value, total.region()), device, role_of(graph_.nodes[node]));
      builder_.convert(rounded, total);
      total = rounded;
    }
    const std::vector<ValueId>& outputs = graph_.nodes[node].outputs;
    publish(context_, node, static_cast<int>(std::ranges::find(outputs, value) - outputs.begin()), homes_[value]);
  }

  // Fills each home beyond the device's own part, and makes one for a device that only reads the value.
  void share_margins(ValueId value) {
    std::map<int, Fragment>& homes = homes_[value];
    if (const auto reach = reaches_.find(value); reach != reaches_.end()) {
      for (const auto& [device, region] : reach->second) {
        if (!homes.contains(device)) homes[device] = allocate_home(value, device, region);
      }
    }
    const int64_t most_elements = slab_bytes(context_.staging) / size_of(graph_.dtype(value));
    for (const auto& [device, home] : homes) {
      const auto written = written_[value].find(device);
      for (const auto& [owner, region] : owned_[value]) {
        const Region box = intersect(region, home.region());
        if (is_empty(box) || (written != written_[value].end() && written->second == region)) continue;
        const int64_t elements = std::max(most_elements, element_count(box) / kMostSlabs);
        for (const Region& slab : slabs_of(box, elements)) storage_.move(slab, home, homes.at(owner));
      }
    }
    for (const auto& [device, home] : homes) storage_.add(value, home);
  }

  const LoweringContext& context_;
  const Graph& graph_;
  ProgramBuilder& builder_;
  Storage& storage_;
  const Pass& pass_;
  const Reaches& reaches_;
  // By result and device: where it is kept, what the device wrote there, and the same without replicas.
  std::map<ValueId, std::map<int, Fragment>> homes_;
  std::map<ValueId, std::map<int, Region>> written_;
  std::map<ValueId, std::map<int, Region>> owned_;
};

}  // namespace

Reaches reaches_of(const Graph& graph, const GraphAxes& axes, const Placement& placement, const Staging& staging) {
  Reaches reaches;
  for (const Pass& pass : staging.passes) {
    if (!pass.is_tiled()) continue;
    for (const Share& share : placement.shares[pass.nodes.back()]) {
      const Tiling tiling(graph, axes, placement, pass, share.device);
      const std::vector<std::optional<Region>> needed = tiling.needed_in_all();
      for (size_t slot = 0; slot < needed.size(); ++slot) {
        const Tiling::Slot& about = tiling.slots()[slot];
        if (!needed[slot] || about.is_made || !staging.stored[about.value]) continue;
        Region& reach = reaches[about.value].try_emplace(share.device, *needed[slot]).first->second;
        reach = bounding_box(reach, *needed[slot]);
      }
    }
  }
  return reaches;
}

void lower_loops(const LoweringContext& context, const Pass& pass, const Reaches& reaches) {
  LoopLowering(context, pass, reaches).run();
}

int64_t slab_bytes(const Staging& staging) {
  int64_t bytes = 64 * kMiB;
  for (int64_t room : staging.room) bytes = std::min(bytes, std::max(room / 4, 4 * kKiB));
  return bytes;
}

}  // namespace ortrain
