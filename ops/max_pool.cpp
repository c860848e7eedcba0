#include "ops/max_pool.h"

#include "runtime/autodiff.h"
#include "runtime/error.h"

namespace ortrain {

std::string MaxPool::describe() const {
  return text("MaxPool {} of {}", to_string(window), to_string(Sources{source}));
}

std::vector<TensorType> MaxPool::infer(const std::vector<TensorType>& inputs) const {
  require_valid(window, extents);
  const Shape x = joined_shape({source}, inputs, 0, window.size());
  return {{activation_shape(x[0], extents, x.back()), inputs[0].dtype}};
}

void MaxPool::differentiate(GradientBuilder& builder) const {
  check(source.is_plain(), "{} was fused before differentiation", describe());
  builder.give(0, builder.graph().add(MaxPoolGradient(window), {builder.gradient(), builder.input(0)}));
}

Domain MaxPool::domain(const Signature& signature) const {
  const Shape& result = signature.outputs[0].shape;
  Domain domain{.extents = {result.begin(), result.end() - 1}, .outputs = {activation_links(result.size())}};
  append_links({source}, signature, domain);
  return domain;
}

Shape MaxPool::local_form(const Region& part, const std::vector<Region>& reads) const {
  return window_shifts(window, reads[0], part);
}

Region MaxPool::reads(const Signature& signature, const Domain& domain, int input, const Region& part) const {
  return input == 0 ? dense_region(window, part, signature.inputs[0].shape) : Op::reads(signature, domain, input, part);
}

InputRole MaxPool::role(const Signature& /*signature*/, int input) const {
  return input == 0 ? InputRole::activation : InputRole::parameter;
}

InputRole MaxPoolGradient::role(const Signature& /*signature*/, int input) const {
  return input <= 1 || input == addend_input() ? InputRole::activation : InputRole::parameter;
}

std::string MaxPoolGradient::describe() const {
  return text("MaxPoolGradient {} of {}{}{}", to_string(window), to_string(Sources{source}), addend ? " + addend" : "",
              sums ? " with sums" : "");
}

std::vector<TensorType> MaxPoolGradient::infer(const std::vector<TensorType>& inputs) const {
  std::vector<TensorType> outputs{{joined_shape({source}, inputs, 1, window.size()), inputs[0].dtype}};
  if (sums) outputs.insert(outputs.end(), 2, {inputs[2].shape, DType::f64});
  return outputs;
}

Domain MaxPoolGradient::domain(const Signature& signature) const {
  const Shape& result = signature.outputs[0].shape;
  const AxisLinks links = activation_links(result.size());
  Domain domain{{result.begin(), result.end() - 1}, {links}, {links}};
  append_links({source}, signature, domain);
  if (addend) domain.inputs.push_back(links);
  if (sums) domain.outputs.insert(domain.outputs.end(), 2, per_channel_links(signature.outputs.back().shape));
  return domain;
}

Shape MaxPoolGradient::local_form(const Region& part, const std::vector<Region>& reads) const {
  Shape form = window_shifts(window, part, reads[0]);
  for (int64_t shift : window_shifts(window, reads[1], reads[0])) form.push_back(shift);
  return form;
}

Region MaxPoolGradient::reads(const Signature& signature, const Domain& domain, int input, const Region& part) const {
  if (input > 1) return Op::reads(signature, domain, input, part);
  Region windows = strided_region(window, part, signature.inputs[0].shape);
  if (input == 0) return windows;
  Region seen = dense_region(window, windows, signature.inputs[1].shape);
  if (!sums) return seen;
  const Region summed = Op::reads(signature, domain, input, part);
  for (size_t axis = 0; axis < seen.size(); ++axis) {
    seen[axis] = seen[axis].empty() ? summed[axis] : bounding_box({seen[axis]}, {summed[axis]})[0];
  }
  return seen;
}

}  // namespace ortrain
