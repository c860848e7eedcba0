#include "compiler/lower/storage.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

// Large enough to use a link's bandwidth, and small enough to be done before the next layer needs the stream.
constexpr int64_t kBucketBytes = 4 * kMiB;
// Copies up to this size are kept for later readers. Larger ones are fetched again, to save memory.
constexpr int64_t kSmallBytes = 64 * kKiB;

}  // namespace

Storage::Storage(const Graph& graph, ProgramBuilder& builder, bool early_inputs)
    : graph_(graph), uses_(graph), builder_(builder), early_inputs_(early_inputs), fragments_(graph.values.size()) {}

Operand Storage::operand(ValueId value, const Region& region) const {
  return {graph_.dtype(value), graph_.shape(value), region};
}

void Storage::add_partial(ValueId value, std::vector<Fragment> members, Combiner combiner) {
  partials_.push_back({value, std::move(members), combiner});
  const auto can_wait = [&](const Partial& partial) { return is_for_the_optimiser(partial.value); };
  int64_t bytes = 0;
  for (const Partial& partial : partials_) bytes += can_wait(partial) ? partial.members[0].span.bytes : 0;
  if (bytes >= kBucketBytes) reduce_partials(can_wait);
}

bool Storage::is_for_the_optimiser(ValueId value) const {
  return !uses_.consumers[value].empty() && graph_.nodes[uses_.consumers[value][0]].phase == Phase::update;
}

void Storage::reduce_partials(const std::function<bool(const Partial&)>& chosen) {
  std::map<std::vector<int>, std::pair<std::vector<std::vector<Fragment>>, std::vector<Combiner>>> by_devices;
  for (const Partial& partial : partials_) {
    if (!chosen(partial)) continue;
    std::vector<int> devices;
    for (const Fragment& member : partial.members) devices.push_back(builder_.device_of(member));
    by_devices[devices].first.push_back(partial.members);
    by_devices[devices].second.push_back(partial.combiner);
    for (const Fragment& member : partial.members) add(partial.value, member);
  }
  std::erase_if(partials_, chosen);
  // A message that is still held back may not be overtaken by a collective.
  builder_.flush_messages();
  for (const auto& [devices, bucket] : by_devices) builder_.all_reduce(bucket.first, bucket.second);
}

const std::vector<Fragment>& Storage::fragments(ValueId value) {
  if (std::ranges::count(partials_, value, &Partial::value) > 0) {
    // Statistics are waited for, so they travel without the gradients. The optimiser needs everything.
    const int producer = uses_.producer[value];
    const bool all = is_for_the_optimiser(value);
    reduce_partials([&](const Partial& partial) { return all || uses_.producer[partial.value] == producer; });
  }
  return fragments_[value];
}

bool Storage::is_local(ValueId value, const Region& region, int device) const {
  const ValueKind kind = graph_.values[value].kind;
  const auto holds = [&](const Fragment& fragment) {
    return builder_.device_of(fragment) == device && builder_.tier_of(fragment) == Tier::device &&
           contains(fragment.region(), region);
  };
  const auto will_hold = [&](const Partial& p) { return p.value == value && std::ranges::any_of(p.members, holds); };
  return kind == ValueKind::input || kind == ValueKind::constant || is_empty(region) ||
         std::ranges::any_of(fragments_[value], holds) || std::ranges::any_of(partials_, will_hold);
}

Fragment Storage::read_input(ValueId value, const Region& region, int device) {
  const Operand wanted = operand(value, region);
  const bool lands_early = early_inputs_ && !builder_.device(device).shares_host_memory;
  Fragment landing = lands_early ? builder_.allocate_persistent(wanted, device, BufferRole::communication)
                                 : builder_.allocate(wanted, device, BufferRole::activations);
  builder_.read_input(graph_.values[value].name, landing);
  if (!lands_early) return landing;
  Fragment working = builder_.allocate(wanted, device, BufferRole::activations);
  builder_.copy(working, landing);
  return working;
}

Fragment Storage::fetch(ValueId value, const Region& region, int device, bool keep, Assembly& assembly) {
  const Value& about = graph_.values[value];
  const Operand wanted = operand(value, region);
  if (is_empty(region)) return {wanted, {}};
  const bool is_here = std::ranges::any_of(fragments(value), [&](const Fragment& fragment) {
    return builder_.device_of(fragment) == device && contains(fragment.region(), region);
  });
  if (!is_here && about.kind == ValueKind::input) {
    Fragment fragment = read_input(value, region, device);
    if (keep || wanted.bytes() <= kBufferAlignment) add(value, fragment);
    return fragment;
  }
  if (!is_here && about.kind == ValueKind::constant) {
    add(value, builder_.allocate_persistent(operand(value, whole(about.type.shape)), device, BufferRole::weights));
    builder_.program().constants.push_back({about.constant, fragments_[value].back().span.buffer});
  }
  Fragment fragment = gather(fragments_[value], wanted, device, assembly);
  if (!is_here && about.kind != ValueKind::constant && graph_.bytes(value) <= kSmallBytes && keep) {
    assembly.worth_keeping.emplace_back(value, fragment);
  }
  return fragment;
}

std::vector<Fragment> Storage::fetch_bands(ValueId value, const Region& region, int device, Assembly& assembly) {
  if (graph_.values[value].kind != ValueKind::computed || is_empty(region)) return {};
  const auto with_rows = [&](Range rows) {
    Region band = region;
    band[1] = rows;
    return band;
  };
  std::optional<Fragment> own;
  for (const Fragment& fragment : fragments(value)) {
    if (builder_.device_of(fragment) != device || builder_.tier_of(fragment) != Tier::device) continue;
    if (fragment.operand_view(region)) return {};
    const Range rows = fragment.region()[1];
    if (!own && !intersect(rows, region[1]).empty()) own = fragment.operand_view(with_rows(rows));
  }
  if (!own) return {};

  std::vector<Fragment> bands;
  const auto add_halo = [&](Range rows) {
    if (!rows.empty()) bands.push_back(gather(fragments_[value], operand(value, with_rows(rows)), device, assembly));
  };
  add_halo({region[1].begin, own->region()[1].begin});
  bands.push_back(*own);
  add_halo({own->region()[1].end, region[1].end});
  return bands;
}

Fragment Storage::gather(const std::vector<Fragment>& sources, const Operand& wanted, int device, Assembly& assembly) {
  for (const Fragment& source : sources) {
    if (builder_.device_of(source) != device || builder_.tier_of(source) != Tier::device) continue;
    if (const std::optional<Fragment> view = source.operand_view(wanted.region)) return *view;
  }
  std::vector<const Fragment*> nearest_first;
  for (const Fragment& source : sources) {
    if (!is_empty(intersect(source.region(), wanted.region))) nearest_first.push_back(&source);
  }
  std::ranges::stable_sort(nearest_first, {}, [&](const Fragment* source) {
    const int from = builder_.device_of(*source);
    return std::tuple(from != device, !share_a_process(builder_.device(from), builder_.device(device)),
                      !contains(source->region(), wanted.region));
  });

  Fragment target = builder_.allocate(wanted, device, BufferRole::communication);
  std::vector<Region> missing{wanted.region};
  for (const Fragment* source : nearest_first) {
    std::vector<Region> still_missing;
    for (const Region& hole : missing) {
      const Region box = intersect(hole, source->region());
      if (!is_empty(box)) bring(box, target, *source, assembly);
      for (Region& rest : subtract(hole, source->region())) still_missing.push_back(std::move(rest));
    }
    missing = std::move(still_missing);
  }
  if (!missing.empty()) bug("'{}' reads {}, which no device has", builder_.layer, to_string(missing[0]));
  return target;
}

void Storage::bring(const Region& box, const Fragment& target, Fragment source, Assembly& assembly) {
  const int device = builder_.device_of(target);
  const bool is_local = builder_.device_of(source) == device;
  const std::optional<Fragment> slot = target.view(box);
  if (builder_.tier_of(source) != Tier::device) {
    if (is_local && slot) return builder_.reload(*slot, source);
    const Fragment loaded = builder_.allocate({source.operand.dtype, source.operand.whole, box},
                                              builder_.device_of(source), BufferRole::communication);
    builder_.reload(loaded, source);
    source = loaded;
  }
  if (!is_local) {
    const Fragment message = packed(box, source);
    source = slot ? *slot : builder_.allocate(message.operand, device, BufferRole::communication);
    builder_.copy(source, message);
    if (slot) return;
  }
  assembly.steps.push_back({box, target, source});
}

Fragment Storage::packed(const Region& box, const Fragment& source) {
  if (const std::optional<Fragment> view = source.view(box)) return *view;
  const Operand operand{source.operand.dtype, source.operand.whole, box};
  Fragment message = builder_.allocate(operand, builder_.device_of(source), BufferRole::communication);
  builder_.copy_box(box, message, source);
  return message;
}

void Storage::finish(Assembly& assembly) {
  builder_.flush_messages();
  for (const Assembly::Step& step : assembly.steps) builder_.copy_box(step.box, step.target, step.source);
  for (auto& [value, fragment] : assembly.worth_keeping) add(value, std::move(fragment));
  assembly = {};
}

void Storage::move(const Region& box, const Fragment& target, const Fragment& source) {
  Assembly assembly;
  const Fragment arrived =
      gather({source}, {source.operand.dtype, source.operand.whole, box}, builder_.device_of(target), assembly);
  finish(assembly);
  builder_.tier_of(target) == Tier::device ? builder_.copy_box(box, target, arrived) : builder_.spill(target, arrived);
}

}  // namespace ortrain
