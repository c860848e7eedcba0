#include "training/step/own_loss.h"

#include <algorithm>
#include <fstream>

#include "ops/elementwise.h"
#include "ops/movement.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {

OwnLoss::OwnLoss(std::string bytes, std::string name)
    : bytes_(std::move(bytes)), name_(std::move(name)), graph_(Model::from_bytes(bytes_, name_)) {
  const std::vector<Port>& inputs = graph_.model.inputs();
  const auto count = [&](const char* input) { return std::ranges::count(inputs, input, &Port::name); };
  if (count("output") != 1 || count("output") + count("target") + count("weight") != std::ssize(inputs))
    fail("{}: a loss has the inputs 'output', 'target' and perhaps 'weight'. Export it with those names.", name_);
  if (const Shape& shape = graph_.model.outputs().front().example; element_count(shape) != 1)
    fail("{}: its output is {}, and a loss is one number. End it in a mean.", name_, to_string(shape));
}

std::shared_ptr<const OwnLoss> OwnLoss::read(const std::filesystem::path& file) {
  constexpr int64_t kLargest = 512 * kMiB;
  std::error_code error;
  const auto size = static_cast<int64_t>(file_size(file, error));
  if (error) fail("cannot read the loss '{}': {}. Check its path.", file.string(), error.message());
  if (size > kLargest) fail("the loss '{}' is over {}. Use a smaller one.", file.string(), format_bytes(kLargest));
  std::string bytes(size, '\0');
  if (!std::ifstream(file, std::ios::binary).read(bytes.data(), size))
    fail("cannot read the loss '{}'. Check that it is readable.", file.string());
  return std::make_shared<const OwnLoss>(std::move(bytes), file.string());
}

ValueId OwnLoss::add_to(Graph& graph, ValueId output, ValueId target, ValueId weight,
                        const std::vector<int>& to_users) const {
  const std::vector<Port>& ports = graph_.model.inputs();
  if (weight != kNoValue && std::ranges::count(ports, "weight", &Port::name) == 0) {
    fail(
        "some pixels are padding, ignored or weighted, but the loss '{}' has no input 'weight' that could tell it. "
        "Give "
        "it one, or use a --crop that needs no padding.",
        name_);
  }
  Shape one_channel = graph.shape(output);
  one_channel.back() = 1;
  std::vector<ValueId> inputs;
  for (const Port& port : ports) {
    ValueId value = port.name == "output" ? output : port.name == "target" ? target : weight;
    if (value == kNoValue) value = fill(graph, one_channel, 1);
    if (port.to_ours.size() != to_users.size() || to_users.size() != graph.shape(value).size()) {
      fail("{}: its '{}' has {} axes, but the model's output has {}.", name_, port.name, port.to_ours.size(),
           to_users.size());
    }
    // Both transpositions at once, which is mostly none.
    std::vector<int> order;
    for (const int axis : port.to_ours) order.push_back(to_users[axis]);
    inputs.push_back(transpose(graph, value, order));
  }
  try {
    return reshape(graph, graph_.add_to(graph, inputs).value, {});
  } catch (const Error& error) {
    fail("the loss '{}' cannot take an output of {}: {}", name_, to_string(permuted(graph.shape(output), to_users)),
         error.what());
  }
}

}  // namespace ortrain
