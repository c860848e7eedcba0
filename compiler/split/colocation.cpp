#include "compiler/split/colocation.h"

#include <algorithm>
#include <numeric>

#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

// Layers and groups of variables, in sets that must share a device.
class Ties {
 public:
  explicit Ties(const Graph& graph) {
    for (const Node& node : graph.nodes) {
      if (node.phase != Phase::forward) continue;
      const int layer = member(layers_, node.layer);
      names_.emplace_back(node.layer, layer);
      // What the backward pass keeps is mostly the results of expensive ops.
      if (!node.op->is_cheap()) bytes_[layer] += graph.bytes(node.outputs[0]);
      for (ValueId input : node.inputs) {
        if (graph.values[input].kind == ValueKind::variable) tie(layer, member(groups_, graph.values[input].group));
      }
    }
    for (ValueId id = 0; id < std::ssize(graph.values); ++id) {
      const Value& value = graph.values[id];
      if (value.kind != ValueKind::variable || !groups_.contains(value.group)) continue;
      names_.emplace_back(value.name, groups_[value.group]);
      bytes_[groups_[value.group]] += graph.bytes(id);
    }
  }

  int set_of(int member) const {
    while (parent_[member] != member) member = parent_[member];
    return member;
  }

  // The earliest member stands for its set, so sets keep the order of the layers.
  void tie(int a, int b) {
    const int first = set_of(a);
    const int second = set_of(b);
    parent_[std::max(first, second)] = std::min(first, second);
  }

  std::vector<std::pair<std::string, int>> matching(const std::string& glob) const {
    std::vector<std::pair<std::string, int>> found;
    std::ranges::copy_if(names_, std::back_inserter(found), [&](const auto& n) { return matches_glob(glob, n.first); });
    if (found.empty()) fail("no layer or variable is named like '{}'. `ortrain inspect` lists the names.", glob);
    return found;
  }

  std::map<int, int64_t> bytes_by_set() const {
    std::map<int, int64_t> bytes;
    for (int member = 0; member < std::ssize(parent_); ++member) bytes[set_of(member)] += bytes_[member];
    return bytes;
  }

  Owners owners(const std::map<int, int>& device_of_set) const {
    const auto owned = [&](const std::map<std::string, int>& members) {
      std::map<std::string, int> result;
      for (const auto& [name, member] : members) {
        if (device_of_set.contains(set_of(member))) result[name] = device_of_set.at(set_of(member));
      }
      return result;
    };
    return {owned(layers_), owned(groups_)};
  }

 private:
  int member(std::map<std::string, int>& members, const std::string& name) {
    const auto [entry, is_new] = members.try_emplace(name, static_cast<int>(parent_.size()));
    if (is_new) {
      parent_.push_back(entry->second);
      bytes_.push_back(0);
    }
    return entry->second;
  }

  std::map<std::string, int> layers_;
  std::map<std::string, int> groups_;
  std::vector<std::pair<std::string, int>> names_;
  std::vector<int> parent_;
  std::vector<int64_t> bytes_;
};

int device_named(const std::vector<DeviceInfo>& devices, const Pin& pin) {
  std::string names;
  for (int device = 0; device < std::ssize(devices); ++device) {
    if (devices[device].name == pin.device || std::to_string(device) == pin.device) return device;
    names += (names.empty() ? "" : ", ") + devices[device].name;
  }
  fail("'{}' is placed on {}, which this run does not use. Choose one of {}, or add it to --devices.", pin.glob,
       pin.device, names);
}

std::map<int, int> pinned_sets(const Ties& ties, const std::vector<DeviceInfo>& devices, const std::vector<Pin>& pins) {
  std::map<int, int> device_of_set;
  std::map<int, std::string> reason;
  for (const Pin& pin : pins) {
    const int device = device_named(devices, pin);
    for (const auto& [name, member] : ties.matching(pin.glob)) {
      const int set = ties.set_of(member);
      const std::string why = text("'{}' is placed on {} by '{}'", name, pin.device, pin.glob);
      if (device_of_set.try_emplace(set, device).first->second != device) {
        fail(
            "{}, and {}, but they must share a device: a layer, its variables and all that is colocated with them "
            "stay together. Place them alike, or drop one of the two.",
            reason[set], why);
      }
      reason.try_emplace(set, why);
    }
  }
  return device_of_set;
}

// Each set goes to the device in whose stretch of the running total its middle falls.
void deal_out(const std::map<int, int64_t>& bytes_by_set, const std::vector<double>& shares,
              std::map<int, int>& device_of_set) {
  std::vector<double> ends(shares.size());
  std::partial_sum(shares.begin(), shares.end(), ends.begin());
  double total = 1;
  for (const auto& [set, bytes] : bytes_by_set) total += static_cast<double>(bytes);
  double before = 0;
  int device = 0;
  for (const auto& [set, bytes] : bytes_by_set) {
    const double middle = (before + static_cast<double>(bytes) / 2) / total * ends.back();
    // Layers that keep nothing, such as activations, stay with the layer before them.
    while (bytes > 0 && device + 1 < std::ssize(ends) && middle > ends[device]) ++device;
    device_of_set.try_emplace(set, device);
    before += static_cast<double>(bytes);
  }
}

}  // namespace

Owners choose_owners(const Graph& graph, const std::vector<DeviceInfo>& devices, const PlanOptions& options,
                     const std::vector<double>& shares) {
  if (shares.empty() && options.pins.empty() && options.colocations.empty()) return {};
  Ties ties(graph);
  for (const std::vector<std::string>& globs : options.colocations) {
    for (const std::string& glob : globs) {
      const int first = ties.matching(globs[0])[0].second;
      for (const auto& [name, member] : ties.matching(glob)) ties.tie(first, member);
    }
  }
  std::map<int, int> device_of_set = pinned_sets(ties, devices, options.pins);
  if (!shares.empty()) deal_out(ties.bytes_by_set(), shares, device_of_set);
  return ties.owners(device_of_set);
}

}  // namespace ortrain
