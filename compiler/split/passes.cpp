#include "compiler/split/passes.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace ortrain {
namespace {

constexpr int kNone = -1;

int position_in(const std::vector<ValueId>& values, ValueId value) {
  return static_cast<int>(std::ranges::find(values, value) - values.begin());
}

}  // namespace

// Results gather in open passes, which merge where they share work, and close when one of their results is needed.
class PassPlanner::Builder {
 public:
  Builder(const PassPlanner& planner, const std::vector<bool>& stored, const Affords& affords)
      : planner_(planner),
        graph_(planner.graph_),
        stored_(stored),
        affords_(affords),
        open_pass_of_(graph_.nodes.size(), kNone),
        found_in_(graph_.nodes.size()),
        first_reader_(graph_.values.size(), kNone),
        is_complete_(graph_.values.size()) {
    for (size_t value = 0; value < is_complete_.size(); ++value) is_complete_[value] = producer(value) < 0;
  }

  std::optional<std::vector<Pass>> build() && {
    for (int node = 0; node < std::ssize(graph_.nodes); ++node) {
      if (planner_.is_large_[node]) open_for(node);
      if (!is_afforded_) return std::nullopt;
    }
    // No variable changes before the last tile is done, so a run that is broken off leaves them all as they were.
    while (!open_.empty()) close(open_.begin()->first);
    for (int node = 0; node < std::ssize(graph_.nodes); ++node) {
      if (!planner_.is_large_[node]) complete(graph_.nodes[node].outputs[0]);
    }
    return std::move(passes_);
  }

 private:
  struct OpenPass {
    Pass pass;
    std::vector<ValueId> stored_operands;
  };

  // What a node needs besides the work that open passes already do.
  struct Needs {
    std::vector<int> nodes;
    std::vector<ValueId> operands;  // In order, each once.
    std::set<int> open_passes;
  };

  int producer(size_t value) const { return planner_.uses_.producer[value]; }

  bool is_remade(ValueId value, int reader) const {
    if (is_complete_[value] || !planner_.is_large_[producer(value)] || planner_.is_sum(value)) {
      return false;
    }
    return !stored_[value] || planner_.stretch_[producer(value)] == planner_.stretch_[reader];
  }

  Needs needs_of(int sink) {
    Needs needs{.nodes = {sink}};
    ++search_;
    for (size_t next = 0; next < needs.nodes.size(); ++next) {
      const int node = needs.nodes[next];
      for (ValueId input : graph_.nodes[node].inputs) {
        if (!is_remade(input, node)) {
          needs.operands.push_back(input);
        } else if (const int open = open_pass_of_[producer(input)]; open != kNone) {
          needs.open_passes.insert(open);
        } else if (std::exchange(found_in_[producer(input)], search_) != search_) {
          needs.nodes.push_back(producer(input));
        }
      }
    }
    std::ranges::sort(needs.operands);
    needs.operands.erase(std::ranges::unique(needs.operands).begin(), needs.operands.end());
    return needs;
  }

  void open_for(int sink) {
    OpenPass joined;
    for (ValueId output : graph_.nodes[sink].outputs) {
      const bool is_read = !planner_.uses_.consumers[output].empty();
      if (planner_.uses_.escapes[output] || (is_read && (stored_[output] || planner_.is_sum(output))))
        joined.pass.results.push_back(output);
    }
    if (joined.pass.results.empty()) return;

    // Closing a pass takes away the work that it shared, so what is needed must be found again.
    Needs needs = needs_of(sink);
    const auto is_complete = [&](ValueId value) -> bool { return is_complete_[value]; };
    for (; !std::ranges::all_of(needs.operands, is_complete); needs = needs_of(sink)) {
      for (ValueId operand : needs.operands) complete(operand);
    }
    joined.pass.nodes = needs.nodes;
    is_afforded_ = std::ranges::all_of(needs.nodes, std::cref(affords_));
    for (ValueId operand : needs.operands) {
      if (!stored_[operand]) continue;
      joined.stored_operands.push_back(operand);
      const int reader = first_reader_[operand];
      if (reader == kNone || open_pass_of_[reader] == kNone) {
        first_reader_[operand] = sink;
      } else if (planner_.same_devices(reader, sink)) {
        needs.open_passes.insert(open_pass_of_[reader]);
      }
    }
    const int name = needs.open_passes.empty() ? sink : *needs.open_passes.begin();
    merge_into(name, joined);
    for (int other : needs.open_passes) {
      if (other != name) merge_into(name, open_.extract(other).mapped());
    }
  }

  void merge_into(int name, const OpenPass& other) {
    const auto append = [](std::vector<int>& to, const std::vector<int>& from) {
      to.insert(to.end(), from.begin(), from.end());
    };
    OpenPass& open = open_[name];
    append(open.pass.nodes, other.pass.nodes);
    append(open.pass.results, other.pass.results);
    append(open.stored_operands, other.stored_operands);
    for (int node : other.pass.nodes) open_pass_of_[node] = name;
  }

  void close(int name) {
    OpenPass open = std::move(open_.extract(name).mapped());
    for (int node : open.pass.nodes) open_pass_of_[node] = kNone;
    for (ValueId operand : open.stored_operands) first_reader_[operand] = kNone;
    for (ValueId result : open.pass.results) is_complete_[result] = stored_[result] || planner_.is_sum(result);
    std::ranges::sort(open.pass.nodes);
    passes_.push_back(std::move(open.pass));
  }

  void complete(ValueId value) {
    if (is_complete_[value]) return;
    const int node = producer(value);
    if (!planner_.is_large_[node]) {
      for (ValueId input : graph_.nodes[node].inputs) complete(input);
      for (ValueId output : graph_.nodes[node].outputs) is_complete_[output] = true;
      passes_.push_back({{node}});
      return;
    }
    // The others that read stored values go too, or those would have to wait for them.
    std::vector<int> due;
    for (const auto& [name, open] : open_) {
      if (name == open_pass_of_[node] || !open.stored_operands.empty()) due.push_back(name);
    }
    for (int name : due) close(name);
  }

  const PassPlanner& planner_;
  const Graph& graph_;
  const std::vector<bool>& stored_;
  const Affords& affords_;
  std::map<int, OpenPass> open_;   // By the node that opened it.
  std::vector<int> open_pass_of_;  // By node.
  std::vector<int> found_in_;      // By node: the last search for needs that came to it.
  int search_ = 0;
  std::vector<int> first_reader_;  // By stored value: a node of an open pass that reads it.
  std::vector<bool> is_complete_;
  std::vector<Pass> passes_;
  bool is_afforded_ = true;
};

std::vector<Pass> one_node_a_pass(const Graph& graph) {
  std::vector<Pass> passes;
  for (int node = 0; node < std::ssize(graph.nodes); ++node) passes.push_back({{node}});
  return passes;
}

PassPlanner::PassPlanner(const Graph& graph, const GraphAxes& axes, const Placement& placement, bool stores_outputs)
    : graph_(graph),
      axes_(axes),
      placement_(placement),
      uses_(graph),
      always_stored_(graph.values.size()),
      is_read_whole_(graph.values.size()) {
  // In a model of images, what has samples but no spatial axis is statistics.
  const bool has_images = std::ranges::any_of(axes.nodes, &NodeSpace::is_spatial);
  for (const NodeSpace& space : axes.nodes)
    is_large_.push_back(has_images ? space.is_spatial() : space.axes[kSamples] != kNoAxis);
  find_stretches();

  for (const Assignment& assignment : graph.assignments) is_read_whole_[assignment.value] = true;
  for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
    const int maker = uses_.producer[value];
    if (maker < 0 || !is_large_[maker] || is_sum(value)) continue;
    const auto is_any_reader = [&](const auto& is) { return std::ranges::any_of(uses_.consumers[value], is); };
    if (is_any_reader([&](int reader) { return !is_large_[reader]; })) is_read_whole_[value] = true;
    always_stored_[value] = is_read_whole_[value] || (stores_outputs && uses_.escapes[value]) ||
                            is_any_reader([&](int reader) { return !same_devices(maker, reader); });
    if (is_any_reader([&](int reader) { return stretch_[reader] != stretch_[maker]; })) boundaries_.push_back(value);
  }
  std::ranges::stable_sort(boundaries_, {}, [&](ValueId value) { return uses_.producer[value]; });
}

bool PassPlanner::is_sum(ValueId value) const {
  const int node = uses_.producer[value];
  return axes_.nodes[node].is_sum(position_in(graph_.nodes[node].outputs, value));
}

bool PassPlanner::same_devices(int node, int other) const {
  return std::ranges::equal(placement_.shares[node], placement_.shares[other], {}, &Share::device, &Share::device);
}

// A stretch also ends where one of its own sums is needed, or a whole axis of one of its values.
void PassPlanner::find_stretches() {
  stretch_.assign(graph_.nodes.size(), kNone);
  std::vector<bool> follows_expensive(graph_.nodes.size());
  std::vector<int> known_after(graph_.values.size(), kNone);  // Of sums, and what small nodes make of them.
  int open = 0;
  int latest = kNone;
  for (int index = 0; index < std::ssize(graph_.nodes); ++index) {
    const Node& node = graph_.nodes[index];
    int waits_for = kNone;
    bool must_end = latest != kNone && !same_devices(latest, index);
    for (int input = 0; input < std::ssize(node.inputs); ++input) {
      const int maker = uses_.producer[node.inputs[input]];
      waits_for = std::max(waits_for, known_after[node.inputs[input]]);
      if (maker < 0 || stretch_[maker] != open) continue;
      if (!is_large_[index]) waits_for = open;
      if (follows_expensive[maker]) follows_expensive[index] = true;
      must_end |= axes_.gathers(graph_, index, input, kSamples) || axes_.gathers(graph_, index, input, kRows);
    }
    if (is_large_[index]) {
      if (must_end || waits_for == open || (follows_expensive[index] && !node.op->is_cheap())) {
        ++open;
        follows_expensive[index] = false;
      }
      if (!node.op->is_cheap()) follows_expensive[index] = true;
      stretch_[latest = index] = open;
    }
    for (ValueId output : node.outputs)
      known_after[output] = !is_large_[index] ? waits_for : (is_sum(output) ? open : kNone);
  }
}

std::vector<bool> PassPlanner::storing(const std::vector<ValueId>& values) const {
  std::vector<bool> stored = always_stored_;
  for (ValueId value : values) stored[value] = true;
  return stored;
}

std::optional<std::vector<Pass>> PassPlanner::passes(const std::vector<bool>& stored, const Affords& affords) const {
  return Builder(*this, stored, affords).build();
}

}  // namespace ortrain
