#include "tests/cuda/any_gpu/steps.h"

#include "tests/support/support.h"
#include "training/step/step_graph.h"

namespace ortrain::testing {

UNetStep::UNetStep(const UNetOptions& net, int64_t batch, const Shape& size, const std::string& loss,
                   OptimizerKind optimizer) {
  const ScratchFolder folder;
  write_unet(folder / "unet.onnx", net);
  Model model(folder / "unet.onnx");
  BatchShape shape{.inputs = model.input_shapes(batch, size), .target = model.output_size(size)};
  shape.target->insert(shape.target->begin(), batch);
  shape.target->push_back(net.classes);
  graph_ = training_graph(model, shape, {.loss = {.terms = parse_loss(loss)}},
                          {.batch_statistics = true, .dropout = true}, {.kind = optimizer}, false);
  image_name_ = model.inputs().front().name;
  variables_ = model.take_variables();
}

NamedTensors UNetStep::inputs() const {
  NamedTensors inputs = OptimizerControls{.learning_rate = 0.01}.inputs();
  for (const Value& value : graph_.values) {
    if (value.kind != ValueKind::input || inputs.contains(value.name)) continue;
    inputs[value.name] = random_tensor(value.type.shape, value.name.size(), 0, 1).converted(value.type.dtype);
  }
  // Something to learn, so that the gradients are more than noise.
  Tensor& target = inputs.at(kTargetInput);
  const Tensor& image = inputs.at(image_name_);
  for (int64_t i = 0; i < target.size(); ++i) target.set(i, image.at(i * image.size() / target.size()) < 0.3 ? 1 : 0);
  return inputs;
}

StepResult UNetStep::run(Backend& backend, const Plan& plan) const {
  require_fit(plan);
  Session session(backend, variables_);
  const NamedTensors given = inputs();
  session.run(plan, given);
  const double loss = session.run(plan, given).at("loss").at(0);
  NamedTensors changes;
  for (const auto& [name, before] : variables_) {
    if (name.find("running") != std::string::npos)
      continue;  // They move far more than the weights, and would hide them.
    Tensor& change = changes[name] = session.variable(name);
    for (int64_t i = 0; i < change.size(); ++i) change.floats()[i] -= before.floats()[i];
  }
  return {loss, changes};
}

}  // namespace ortrain::testing
