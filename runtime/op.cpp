#include "runtime/op.h"

#include <algorithm>

#include "runtime/error.h"

namespace ortrain {

void Op::differentiate(GradientBuilder& /*builder*/) const { bug("{} has no gradient", describe()); }

Region Op::reads(const Signature& signature, const Domain& domain, int input, const Region& part) const {
  return linked_region(signature.inputs[input].shape, domain.inputs[input], domain.extents, part);
}

double Op::flops(const Signature& signature) const {
  int64_t most = 0;
  for (const auto* operands : {&signature.inputs, &signature.outputs}) {
    for (const TensorType& type : *operands) most = std::max(most, element_count(type.shape));
  }
  return static_cast<double>(most);
}

Region linked_region(const Shape& shape, const AxisLinks& links, const Shape& extents, const Region& part) {
  Region region = whole(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (links[axis] == kNoAxis || shape[axis] == 0) continue;
    const int64_t factor = shape[axis] / extents[links[axis]];
    region[axis] = {part[links[axis]].begin * factor, part[links[axis]].end * factor};
  }
  return region;
}

Region writes(const Signature& signature, const Domain& domain, int output, const Region& part) {
  return linked_region(signature.outputs[output].shape, domain.outputs[output], domain.extents, part);
}

Region part_writing(const Signature& signature, const Domain& domain, int output, const Region& region) {
  Region part = whole(domain.extents);
  for (size_t axis = 0; axis < region.size(); ++axis) {
    const int link = domain.outputs[output][axis];
    if (link == kNoAxis) continue;
    const int64_t factor = signature.outputs[output].shape[axis] / domain.extents[link];
    part[link] = {floor_div(region[axis].begin, factor), ceil_div(region[axis].end, factor)};
  }
  return part;
}

bool is_partial(const Domain& domain, int output, const Region& part) {
  const AxisLinks& links = domain.outputs[output];
  for (int axis = 0; axis < std::ssize(part); ++axis) {
    if (part[axis].size() != domain.extents[axis] && std::ranges::find(links, axis) == links.end()) return true;
  }
  return false;
}

AxisLinks broadcast_links(const Shape& shape, const Shape& extents) {
  AxisLinks links(shape.size());
  for (int axis = 0; axis < std::ssize(shape); ++axis) links[axis] = shape[axis] == extents[axis] ? axis : kNoAxis;
  return links;
}

Domain broadcast_domain(const Signature& signature, const Shape& extents) {
  Domain domain{.extents = extents};
  for (const TensorType& type : signature.inputs) domain.inputs.push_back(broadcast_links(type.shape, extents));
  for (const TensorType& type : signature.outputs) domain.outputs.push_back(broadcast_links(type.shape, extents));
  return domain;
}

Domain whole_domain(const Signature& signature) {
  Domain domain;
  for (const TensorType& type : signature.inputs) domain.inputs.emplace_back(type.shape.size(), kNoAxis);
  for (const TensorType& type : signature.outputs) domain.outputs.emplace_back(type.shape.size(), kNoAxis);
  return domain;
}

}  // namespace ortrain
