#include "compiler/lower/halos.h"

#include <algorithm>
#include <numeric>

namespace ortrain {
namespace {

// More than this many times a device's own part is no halo, but a gather.
constexpr int64_t kLargestReach = 4;

}  // namespace

Halos::Halos(const LoweringContext& context, int node, int output)
    : context_(context),
      builder_(context.builder),
      value_(context.graph.nodes[node].outputs[output]),
      role_(role_of(context.graph.nodes[node])) {
  if (!find_reaches(node, output)) reaches_.clear();
}

bool Halos::find_reaches(int node, int output) {
  const NodeSpace& space = context_.axes.nodes[node];
  const std::vector<Share>& shares = context_.placement.shares[node];
  if (shares.size() == 1 || builder_.device(0).shares_host_memory || space.op->is_view() || !space.is_spatial() ||
      space.is_sum(output)) {
    return false;
  }
  bool has_halos = false;
  for (size_t i = 0; i < shares.size(); ++i) {
    if (is_empty(shares[i].part)) continue;
    const Region own = space.writes(output, shares[i].part);
    Region& reach = reaches_[shares[i].device] = own;
    for (int reader : context_.uses.consumers[value_]) {
      const std::vector<Share>& reading = context_.placement.shares[reader];
      const std::vector<ValueId>& inputs = context_.graph.nodes[reader].inputs;
      if (reading.size() != shares.size() || is_empty(reading[i].part)) continue;
      for (int input = 0; input < std::ssize(inputs); ++input) {
        if (inputs[input] == value_)
          reach = bounding_box(reach, context_.axes.nodes[reader].reads(input, reading[i].part));
      }
    }
    if (element_count(reach) > kLargestReach * element_count(own)) return false;
    // A box must be copied into the larger buffer, and then takes its memory twice. Bands of several samples need no
    // copy if their interior is computed first.
    const bool is_band = std::equal(own.begin() + std::min<size_t>(2, own.size()), own.end(),
                                    reach.begin() + std::min<size_t>(2, own.size()));
    if (!is_contiguous(own, reach) && (is_band || !context_.generous)) return false;
    has_halos |= reach != own;
  }
  return has_halos;
}

Fragment Halos::allocate_part(int device, const Operand& part) {
  if (reaches_.contains(device)) {
    const Operand reach = context_.storage.operand(value_, reaches_.at(device));
    const Fragment& padded = padded_[device] = builder_.allocate(reach, device, role_);
    // With halos along one axis, all that neighbours take is of the part itself.
    const int64_t axes = std::inner_product(reach.region.begin(), reach.region.end(), part.region.begin(), 0,
                                            std::plus(), std::not_equal_to());
    const std::optional<Fragment> view = padded.operand_view(part.region);
    if (view && axes <= 1) return written_[device] = *view;
    written_[device] = padded;
  }
  return builder_.allocate(part, device, role_);
}

// Each box comes from the device that knows the most of it.
std::vector<Halos::Message> Halos::messages_for(const std::map<int, Region>& known, size_t axis) const {
  std::vector<Message> messages;
  for (const auto& [device, own] : known) {
    Region wanted = own;
    wanted[axis] = reaches_.at(device)[axis];
    for (std::vector<Region> missing = subtract(wanted, own); !missing.empty();) {
      const Region hole = missing.back();
      missing.pop_back();
      const auto best = std::ranges::max_element(
          known, {}, [&](const auto& other) { return element_count(intersect(hole, other.second)); });
      messages.push_back({intersect(hole, best->second), best->first, device});
      std::ranges::move(subtract(hole, best->second), std::back_inserter(missing));
    }
  }
  return messages;
}

// All on the copy streams, and all the packing first, so that no device's message queues behind one that it awaits.
// What is packed has memory of its own, or the next kernels would wait to reuse it.
void Halos::send(const std::vector<Message>& messages) {
  const auto end_of = [&](const Region& box, int device) {
    const std::optional<Fragment> view = padded_.at(device).view(box);
    const Operand packed = context_.storage.operand(value_, box);
    return view ? *view : builder_.allocate_persistent(packed, device, BufferRole::communication);
  };
  const auto is_apart = [&](const Fragment& end, int device) {
    return end.span.buffer != padded_.at(device).span.buffer;
  };
  std::vector<std::pair<Fragment, Fragment>> ends;
  for (const auto& [box, from, to] : messages) {
    const Fragment& source = ends.emplace_back(end_of(box, from), end_of(box, to)).first;
    if (is_apart(source, from)) builder_.launch_copy(box, source, written_.at(from), Lane::copy);
  }
  for (const auto& [source, target] : ends) builder_.copy(target, source);
  builder_.flush_messages();
  for (size_t i = 0; i < messages.size(); ++i) {
    const auto& [box, from, to] = messages[i];
    if (is_apart(ends[i].second, to)) builder_.launch_copy(box, padded_.at(to), ends[i].second, Lane::copy);
  }
}

// One axis at a time, each passing on what the last has brought: corners then need no messages of their own. The
// outermost axis goes last, since its slices are contiguous only with their halos.
void Halos::exchange(const std::map<int, Fragment>& parts) {
  if (padded_.empty()) return;
  std::map<int, Region> known;
  for (const auto& [device, part] : parts) {
    known[device] = part.region();
    if (part.span.buffer != padded_.at(device).span.buffer)
      builder_.launch_copy(part.region(), padded_.at(device), part, Lane::compute);
  }
  for (size_t axis = known.begin()->second.size(); axis-- > 0;) {
    send(messages_for(known, axis));
    for (auto& [device, region] : known) region[axis] = reaches_.at(device)[axis];
  }
  for (const auto& [device, padded] : padded_) context_.storage.add(value_, padded);
}

}  // namespace ortrain
