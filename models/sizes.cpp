// Which input sizes a model takes. Any graph can be asked by lowering it, so these simply try.
#include <algorithm>

#include "models/lowering.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// No usual network's valid sizes lie further apart.
constexpr int64_t kLongestStep = 256;

// One spatial axis of the input, with the others as in the example.
class AxisProbe {
 public:
  AxisProbe(const Model& model, size_t axis)
      : model_(model), axis_(axis), example_(model.inputs().front().example_size()) {}

  int64_t example() const { return example_[axis_]; }

  // Empty if the model takes it.
  std::string complaint(int64_t extent) const {
    Shape size = example_;
    size[axis_] = extent;
    try {
      const Lowering lowering(model_.imported(), model_.input_shapes(model_.inputs().front().example[0], size), {});
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  std::optional<int64_t> first_valid(int64_t at_least) const {
    // The example is valid, so a search from below it cannot fail.
    const int64_t last = std::max(example(), at_least + kLongestStep);
    for (int64_t extent = std::max<int64_t>(at_least, 1); extent <= last; ++extent) {
      if (complaint(extent).empty()) return extent;
    }
    return std::nullopt;
  }

  SizeRule rule() const {
    const std::optional<int64_t> next = first_valid(example() + 1);
    if (!next) return {example(), 0, complaint(2 * example())};
    // Rounding can make a run of neighbours valid, so the step is the least one that goes on working.
    int64_t step = *next - example();
    while (!repeats_every(step)) {
      const std::optional<int64_t> further = first_valid(example() + step + 1);
      if (!further || *further - example() > kLongestStep) return {example(), 0, complaint(2 * example())};
      step = *further - example();
    }
    int64_t least = (example() - 1) % step + 1;
    while (!complaint(least).empty()) least += step;
    return {least, step};
  }

 private:
  bool repeats_every(int64_t step) const {
    constexpr int64_t kMultiples[] = {2, 3, 5, 9, 17, 33};
    return std::ranges::all_of(kMultiples, [&](int64_t k) { return complaint(example() + k * step).empty(); });
  }

  const Model& model_;
  size_t axis_;
  Shape example_;
};

}  // namespace

std::vector<Shape> Model::input_shapes(int64_t batch, const Shape& size) const {
  const Port& first = inputs().front();
  const Shape example = first.example_size();
  if (size.size() != example.size()) {
    fail("the model's input '{}' has {} spatial axes, and the size {} has {}", first.name, example.size(),
         to_string(size), size.size());
  }
  std::vector<Shape> shapes;
  for (const Port& port : inputs()) {
    Shape& shape = shapes.emplace_back(port.example);
    if (!shape.empty() && !first.example.empty() && shape[0] == first.example[0]) shape[0] = batch;
    if (port.is_image() && port.example_size() == example) std::ranges::copy(size, shape.begin() + 1);
  }
  return shapes;
}

std::optional<Shape> Model::output_size(const Shape& size) const {
  const Shape& example = inputs().front().example;
  const std::vector<Shape> shapes = input_shapes(example.empty() ? 1 : example[0], size);
  try {
    const BoundModel bound = bind(shapes);
    Port output = outputs().front();
    output.example = bound.graph.shape(bound.outputs.front().value);
    return output.example_size();
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<Shape> Model::valid_size(const Shape& at_least) const {
  if (output_size(at_least)) return at_least;
  Shape size;
  for (size_t axis = 0; axis < at_least.size(); ++axis) {
    const std::optional<int64_t> extent = AxisProbe(*this, axis).first_valid(at_least[axis]);
    if (!extent) return std::nullopt;
    size.push_back(*extent);
  }
  if (output_size(size)) return size;
  // The axes depend on each other, as when only their product is fixed.
  Shape example = inputs().front().example_size();
  if (std::ranges::equal(example, at_least, std::greater_equal<>())) return example;
  return std::nullopt;
}

std::vector<SizeRule> Model::size_rules() const {
  std::vector<SizeRule> rules;
  for (int axis = 0; axis < inputs().front().spatial_rank(); ++axis) rules.push_back(AxisProbe(*this, axis).rule());
  return rules;
}

}  // namespace ortrain
