#include "compiler/lower/stage_lowering.h"

#include <algorithm>
#include <set>

#include "runtime/error.h"

namespace ortrain {
namespace {

// A piece on its way: its operands from outside the stage are being fetched.
struct Task {
  int device = 0;
  Piece piece;
  std::map<ValueId, Fragment> at_hand;   // Also what the piece's earlier nodes have made.
  std::map<size_t, BandsByInput> bands;  // By position in the stage: inputs that are not at hand in one piece.
  Assembly assembly;
};

class StageLowering {
 public:
  StageLowering(const LoweringContext& context, const Stage& stage)
      : context_(context), graph_(context.graph), builder_(context.builder), storage_(context.storage), stage_(stage) {
    for (int node : stage.nodes)
      made_here_.insert(graph_.nodes[node].outputs.begin(), graph_.nodes[node].outputs.end());
  }

  // Devices take turns piece by piece. Loads are issued a piece early and stores a piece late: their buffers are then
  // alive beside the kernel's, so memory reuse does not make them wait for it.
  void run() {
    std::vector<std::vector<Task>> rounds = make_rounds();
    const size_t ahead = stage_.pieces > 1 ? 1 : rounds.size();
    size_t started = 0;
    for (size_t round = 0; round < rounds.size(); ++round) {
      for (; started < rounds.size() && started <= round + ahead; ++started) {
        for (Task& task : rounds[started]) start(task);
      }
      builder_.flush_messages();
      const std::vector<Assembly::Step> earlier_spills = std::move(spills_);
      spills_.clear();
      for (Task& task : rounds[round]) compute(task);
      spill(earlier_spills);
      rounds[round].clear();
    }
    spill(spills_);
    for (int node : stage_.nodes) publish(node);
  }

 private:
  const NodeSpace& space(int node) const { return context_.axes.nodes[node]; }

  // Parts of the stage's nodes, by device. A device that has no share of a node gets no part of it.
  std::map<int, std::vector<Region>> parts_by_device() const {
    std::map<int, std::vector<Region>> parts;
    for (int node : stage_.nodes) {
      for (const Share& share : context_.placement.shares[node]) parts[share.device].push_back(share.part);
    }
    for (const auto& [device, all] : parts)
      check(all.size() == stage_.nodes.size(), "a stage's nodes differ in devices");
    return parts;
  }

  std::vector<Piece> pieces_on(int device, const std::vector<Region>& parts) const {
    if (stage_.pieces > 1 || stage_.nodes.size() > 1) {
      return cut_into_pieces(graph_, context_.axes, stage_, parts, context_.stored);
    }
    if (is_empty(parts[0])) return {};
    const int node = stage_.nodes[0];
    const std::vector<ValueId>& inputs = graph_.nodes[node].inputs;
    const auto is_local = [&](const Region& part) {
      for (int i = 0; i < std::ssize(inputs); ++i) {
        const bool has_rows = context_.axes.values[inputs[i]][kRows] != kNoAxis;
        if (has_rows && !storage_.is_local(inputs[i], space(node).reads(i, part), device)) return false;
      }
      return true;
    };
    std::vector<Piece> pieces;
    for (const Region& part : interior_first(space(node), parts[0], is_local)) pieces.push_back({{part}, {part}});
    return pieces;
  }

  std::vector<std::vector<Task>> make_rounds() {
    std::vector<std::vector<Task>> rounds;
    for (const auto& [device, parts] : parts_ = parts_by_device()) {
      std::vector<Piece> pieces = pieces_on(device, parts);
      if (pieces.size() > rounds.size()) rounds.resize(pieces.size());
      if (pieces.size() > 1) in_pieces_.insert(device);
      for (size_t i = 0; i < pieces.size(); ++i) rounds[i].push_back({device, std::move(pieces[i])});
    }
    return rounds;
  }

  template <typename Visitor>
  void for_each_read(const Task& task, const Visitor& visit) {
    for (size_t i = 0; i < stage_.nodes.size(); ++i) {
      const Node& node = graph_.nodes[stage_.nodes[i]];
      for (int input = 0; task.piece.computed[i] && input < std::ssize(node.inputs); ++input) {
        builder_.layer = node.layer;
        visit(i, input, space(stage_.nodes[i]).reads(input, *task.piece.computed[i]));
      }
    }
  }

  // Fetches each outside value once, with all that the piece's nodes read of it.
  void start(Task& task) {
    std::map<ValueId, Region> needs;
    for_each_read(task, [&](size_t position, int input, const Region& region) {
      const Node& node = graph_.nodes[stage_.nodes[position]];
      const ValueId value = node.inputs[input];
      if (made_here_.contains(value) || is_empty(region)) return;
      if (builder_.reads_bands(*node.op, input)) {
        std::vector<Fragment> bands = storage_.fetch_bands(value, region, task.device, task.assembly);
        if (!bands.empty()) {
          task.bands[position][input] = std::move(bands);
          return;
        }
      }
      Region& need = needs.try_emplace(value, region).first->second;
      need = bounding_box(need, region);
    });
    for (const auto& [value, region] : needs) {
      const bool keep =
          context_.staging.tiers[value] == Tier::device && (stage_.pieces == 1 || region == whole(graph_.shape(value)));
      task.at_hand[value] = storage_.fetch(value, region, task.device, keep, task.assembly);
    }
  }

  void compute(Task& task) {
    storage_.finish(task.assembly);
    for (size_t i = 0; i < stage_.nodes.size(); ++i) {
      if (task.piece.computed[i]) compute_node(task, i);
    }
  }

  void compute_node(Task& task, size_t position) {
    const Node& node = graph_.nodes[stage_.nodes[position]];
    const NodeSpace& own = space(stage_.nodes[position]);
    const Region& part = *task.piece.computed[position];
    builder_.layer = node.layer;

    const BandsByInput& bands = task.bands[position];
    std::vector<Fragment> inputs;
    std::vector<bool> unchanging;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const Operand wanted = storage_.operand(node.inputs[i], own.reads(i, part));
      inputs.push_back(wanted.size() == 0 || bands.contains(i)
                           ? Fragment{wanted, {}}
                           : storage_.gather({task.at_hand.at(node.inputs[i])}, wanted, task.device, task.assembly));
      unchanging.push_back(context_.unchanging[node.inputs[i]] && !in_pieces_.contains(task.device));
    }
    storage_.finish(task.assembly);

    std::vector<Fragment> outputs;
    for (int i = 0; i < std::ssize(node.outputs); ++i) {
      const Operand written = storage_.operand(node.outputs[i], own.writes(i, part));
      outputs.push_back(node.op->is_view() ? Fragment{written, inputs[0].span} : place_for(task, position, i, written));
      task.at_hand[node.outputs[i]] = outputs.back();
    }
    if (!node.op->is_view()) {
      const double share =
          static_cast<double>(element_count(part)) / static_cast<double>(element_count(own.domain.extents));
      builder_.launch(task.device, node.op, inputs, outputs, share * node.op->flops(own.signature), unchanging, bands);
    }
    for (int i = 0; task.piece.owned[position] && i < std::ssize(node.outputs); ++i)
      keep(task, position, i, outputs[i]);
  }

  BufferRole role_of(size_t position) const {
    return graph_.nodes[stage_.nodes[position]].phase == Phase::forward ? BufferRole::activations
                                                                        : BufferRole::gradients;
  }

  // Where the device keeps its whole part of an output.
  const Fragment& home(int device, size_t position, int output) {
    const ValueId value = graph_.nodes[stage_.nodes[position]].outputs[output];
    const auto [entry, is_new] = homes_.try_emplace({value, device});
    if (is_new) {
      const Region region = space(stage_.nodes[position]).writes(output, parts_.at(device)[position]);
      entry->second =
          builder_.allocate(storage_.operand(value, region), device, role_of(position), context_.staging.tiers[value]);
    }
    return entry->second;
  }

  // Whether an earlier piece has already given a partial result for this region.
  bool is_begun(ValueId value, int device, const Region& region) const {
    return begun_.contains({value, device, origin_of(region)});
  }

  // The kernel writes straight into the value's home where it can.
  Fragment place_for(const Task& task, size_t position, int output, const Operand& written) {
    const ValueId value = graph_.nodes[stage_.nodes[position]].outputs[output];
    if (context_.stored[value] && written.size() > 0 && context_.staging.tiers[value] == Tier::device &&
        task.piece.owned[position] == task.piece.computed[position] && !is_begun(value, task.device, written.region)) {
      if (const auto view = home(task.device, position, output).operand_view(written.region)) return *view;
    }
    return builder_.allocate(written, task.device, role_of(position));
  }

  void keep(const Task& task, size_t position, int output, const Fragment& result) {
    const int node = stage_.nodes[position];
    const ValueId value = graph_.nodes[node].outputs[output];
    const Region box = space(node).writes(output, *task.piece.owned[position]);
    if (!context_.stored[value] || is_empty(box)) return;
    if (space(node).op->is_view() && !in_pieces_.contains(task.device) && box == result.region() &&
        context_.staging.tiers[value] == Tier::device) {
      homes_[{value, task.device}] = result;
      return;
    }
    const Fragment& target = home(task.device, position, output);
    if (!begun_.insert({value, task.device, origin_of(box)}).second) {
      accumulate(space(node).op->combiner(), target, result);
    } else if (builder_.tier_of(target) != Tier::device) {
      spills_.push_back({box, target, result});
    } else if (result.span.buffer != target.span.buffer) {
      storage_.store(box, target, result);
    }
  }

  void accumulate(Combiner combiner, const Fragment& target, const Fragment& part) {
    Assembly assembly;
    const Fragment total = storage_.gather({target}, part.operand, builder_.device_of(target), assembly);
    storage_.finish(assembly);
    builder_.combine(combiner, total, part);
    if (total.span.buffer != target.span.buffer) storage_.store(part.region(), target, total);
  }

  void spill(const std::vector<Assembly::Step>& steps) {
    for (const Assembly::Step& step : steps) storage_.store(step.box, step.target, step.source);
  }

  void publish(int node) {
    builder_.layer = graph_.nodes[node].layer;
    for (int output = 0; output < std::ssize(graph_.nodes[node].outputs); ++output) {
      const ValueId value = graph_.nodes[node].outputs[output];
      if (!context_.stored[value]) continue;
      for (std::vector<Fragment>& members : results_to_combine(node, output)) {
        if (members.size() == 1) {
          storage_.add(value, members[0]);
        } else {
          storage_.add_partial(value, std::move(members), space(node).op->combiner());
        }
      }
    }
  }

  // Devices that wrote one region from different parts hold partial results. Replicas of a part must count once, so
  // the first replicas of all parts make one set, the second ones another, and so on.
  std::vector<std::vector<Fragment>> results_to_combine(int node, int output) {
    const ValueId value = graph_.nodes[node].outputs[output];
    const std::vector<Share>& shares = context_.placement.shares[node];
    std::map<std::tuple<Shape, Shape, int64_t>, std::vector<Fragment>> sets;
    std::vector<int> idle;
    for (auto share = shares.begin(); share != shares.end(); ++share) {
      const auto found = homes_.find({value, share->device});
      if (found == homes_.end()) {
        idle.push_back(share->device);
        continue;
      }
      const int64_t replica = is_partial(space(node).domain, output, share->part)
                                  ? std::ranges::count(shares.begin(), share, share->part, &Share::part)
                                  : -1 - share->device;
      sets[{origin_of(found->second.region()), found->second.operand.shape(), replica}].push_back(found->second);
    }
    std::vector<std::vector<Fragment>> result;
    for (auto& [key, members] : sets) result.push_back(std::move(members));
    // Devices with no work join in, since collectives over all devices are the fast ones.
    if (result.size() == 1 && result[0].size() > 1) {
      for (int device : idle) {
        result[0].push_back(builder_.allocate(result[0][0].operand, device, BufferRole::communication));
        builder_.fill_with_identity(space(node).op->combiner(), result[0].back());
      }
      std::ranges::sort(result[0], {}, [&](const Fragment& member) { return builder_.device_of(member); });
    }
    return result;
  }

  const LoweringContext& context_;
  const Graph& graph_;
  ProgramBuilder& builder_;
  Storage& storage_;
  const Stage& stage_;
  std::set<ValueId> made_here_;
  std::map<int, std::vector<Region>> parts_;
  std::set<int> in_pieces_;
  std::map<std::pair<ValueId, int>, Fragment> homes_;
  std::set<std::tuple<ValueId, int, Shape>> begun_;
  std::vector<Assembly::Step> spills_;
};

}  // namespace

void lower_stage(const LoweringContext& context, const Stage& stage) { StageLowering(context, stage).run(); }

}  // namespace ortrain
