#include "ops/resample.h"

#include <algorithm>

#include "runtime/autodiff.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

int64_t modulo(int64_t a, int64_t b) { return a - floor_div(a, b) * b; }

// Tables grow with the extent, so an absurd one must be refused before it is built.
constexpr int64_t kLongestAxis = int64_t{1} << 26;

}  // namespace

AxisMap AxisMap::picking(int64_t input_extent, const std::vector<int64_t>& sources) {
  AxisMap map(input_extent);
  map.taps.reserve(sources.size());
  map.starts.reserve(sources.size() + 1);
  for (int64_t source : sources) {
    if (source >= 0) map.taps.push_back({source, 1});
    map.starts.push_back(std::ssize(map.taps));
  }
  return map;
}

void AxisMap::append(std::vector<Tap> position) {
  std::ranges::stable_sort(position, {}, &Tap::source);
  for (size_t i = 0; i < position.size();) {
    Tap merged{position[i].source, 0};
    for (; i < position.size() && position[i].source == merged.source; ++i) merged.weight += position[i].weight;
    if (merged.weight != 0) taps.push_back(merged);
  }
  starts.push_back(std::ssize(taps));
}

bool AxisMap::is_identity() const {
  if (output_extent() != input_extent || std::ssize(taps) != input_extent) return false;
  for (int64_t i = 0; i < input_extent; ++i) {
    if (starts[i] != i || taps[i].source != i || taps[i].weight != 1) return false;
  }
  return true;
}

AxisMap AxisMap::transposed() const {
  AxisMap result(output_extent());
  result.starts.assign(input_extent + 1, 0);
  for (const Tap& tap : taps) ++result.starts[tap.source + 1];
  for (int64_t i = 0; i < input_extent; ++i) result.starts[i + 1] += result.starts[i];
  result.taps.resize(taps.size());
  std::vector<int64_t> next = result.starts;
  for (int64_t position = 0; position < output_extent(); ++position) {
    for (int64_t i = starts[position]; i < starts[position + 1]; ++i) {
      result.taps[next[taps[i].source]++] = {position, taps[i].weight};
    }
  }
  return result;
}

Range AxisMap::sources_of(Range positions) const {
  if (positions.empty() || starts[positions.begin] == starts[positions.end]) return {};
  const auto [lowest, highest] = std::ranges::minmax_element(taps.begin() + starts[positions.begin],
                                                             taps.begin() + starts[positions.end], {}, &Tap::source);
  return {lowest->source, highest->source + 1};
}

AxisMap AxisMap::restricted(Range positions, Range sources) const {
  AxisMap result(sources.size());
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    for (int64_t i = starts[position]; i < starts[position + 1]; ++i) {
      result.taps.push_back({taps[i].source - sources.begin, taps[i].weight});
    }
    result.starts.push_back(std::ssize(result.taps));
  }
  return result;
}

std::string Resample::describe() const {
  std::string result = "Resample";
  for (size_t axis = 0; axis < maps.size(); ++axis) {
    if (maps[axis]) result += text(" axis {}: {} to {}", axis, maps[axis]->input_extent, maps[axis]->output_extent());
  }
  return result;
}

std::vector<TensorType> Resample::infer(const std::vector<TensorType>& inputs) const {
  TensorType result = inputs[0];
  check(maps.size() == result.shape.size(), "{} maps for a tensor of {}", maps.size(), to_string(result.shape));
  for (size_t axis = 0; axis < maps.size(); ++axis) {
    if (!maps[axis]) continue;
    const int64_t extent = result.shape[axis];
    check(maps[axis]->input_extent == extent, "{} is given a tensor of {}", describe(), to_string(inputs[0].shape));
    for (const Tap& tap : maps[axis]->taps) {
      if (tap.source < 0 || tap.source >= extent) fail("it reads position {} of an axis of {}", tap.source, extent);
    }
    result.shape[axis] = maps[axis]->output_extent();
  }
  return {result};
}

void Resample::differentiate(GradientBuilder& builder) const {
  Maps transposed;
  for (const auto& map : maps) transposed.push_back(map ? std::make_shared<const AxisMap>(map->transposed()) : nullptr);
  builder.give(0, builder.graph().add(Resample(std::move(transposed)), {builder.gradient()}));
}

Domain Resample::domain(const Signature& signature) const {
  const Shape& result = signature.outputs[0].shape;
  const AxisLinks links = broadcast_links(result, result);
  return {result, {links}, {links}};
}

Region Resample::reads(const Signature& /*signature*/, const Domain& /*domain*/, int /*input*/,
                       const Region& part) const {
  Region region = part;
  for (size_t axis = 0; axis < maps.size(); ++axis) {
    if (maps[axis]) region[axis] = maps[axis]->sources_of(part[axis]);
  }
  return region;
}

// The size of a kernel's tables.
Shape Resample::local_form(const Region& part, const std::vector<Region>& /*reads*/) const {
  Shape taps;
  for (size_t axis = 0; axis < maps.size(); ++axis) {
    if (maps[axis]) taps.push_back(maps[axis]->starts[part[axis].end] - maps[axis]->starts[part[axis].begin]);
  }
  return taps;
}

ValueId resample(Graph& graph, ValueId x, Resample::Maps maps, float fill) {
  for (auto& map : maps) {
    if (map && map->is_identity()) map = nullptr;
  }
  if (std::ranges::count(maps, nullptr) == std::ssize(maps)) return x;
  return graph.add(Resample(std::move(maps), fill), {x});
}

ValueId crop(Graph& graph, ValueId x, const Region& region) {
  Shape before;
  Shape after;
  for (size_t axis = 0; axis < region.size(); ++axis) {
    before.push_back(-region[axis].begin);
    after.push_back(region[axis].end - graph.shape(x)[axis]);
  }
  return pad(graph, x, before, after, PadMode::constant);
}

int64_t padded_source(int64_t index, int64_t extent, PadMode mode) {
  if (index >= 0 && index < extent) return index;
  if (mode == PadMode::constant || extent == 0) return -1;
  if (mode == PadMode::wrap) return modulo(index, extent);
  if (mode == PadMode::edge || extent == 1) return std::clamp<int64_t>(index, 0, extent - 1);
  const int64_t phase = modulo(index, 2 * extent - 2);
  return phase < extent ? phase : 2 * extent - 2 - phase;
}

ValueId pad(Graph& graph, ValueId x, const Shape& before, const Shape& after, PadMode mode, float fill) {
  const Shape shape = graph.shape(x);
  Resample::Maps maps(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (before[axis] == 0 && after[axis] == 0) continue;
    const auto absurd = [](int64_t amount) { return amount > kLongestAxis || amount < -kLongestAxis; };
    if (absurd(before[axis]) || absurd(after[axis]) || shape[axis] + before[axis] + after[axis] < 0) {
      fail("'{}': an axis of {} cannot be padded by {} and {}", graph.layer, shape[axis], before[axis], after[axis]);
    }
    std::vector<int64_t> sources;
    for (int64_t i = -before[axis]; i < shape[axis] + after[axis]; ++i) {
      sources.push_back(padded_source(i, shape[axis], mode));
    }
    maps[axis] = std::make_shared<const AxisMap>(AxisMap::picking(shape[axis], sources));
  }
  return resample(graph, x, std::move(maps), fill);
}

}  // namespace ortrain
