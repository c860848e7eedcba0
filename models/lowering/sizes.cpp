// Which input sizes a model takes. Any graph can be asked by lowering it, so these simply try.
#include <algorithm>
#include <map>
#include <ranges>

#include "models/lowering/lowering.h"
#include "runtime/error.h"

namespace ortrain {
namespace {

// Whatever a network's stride is, it almost surely divides one of these or the example's extent.
constexpr int64_t kCommonPeriods[] = {256, 1024, 81 * 5};

// One spatial axis of the input, with the others as in the example.
class AxisProbe {
 public:
  AxisProbe(const Model& model, size_t axis)
      : model_(model), axis_(axis), example_(model.inputs().front().example_size()) {}

  int64_t example() const { return example_[axis_]; }

  // Empty if the model takes it.
  const std::string& complaint(int64_t extent) {
    const auto [entry, is_new] = complaints_.try_emplace(extent);
    if (!is_new) return entry->second;
    Shape size = example_;
    size[axis_] = extent;
    try {
      const Lowering lowering(model_.imported(), model_.input_shapes(model_.inputs().front().example[0], size), {});
    } catch (const Error& error) {
      entry->second = error.what();
    }
    return entry->second;
  }

  SizeRule rule() {
    int64_t step = period();
    if (step == 0) return {example(), 0, complaint(2 * example())};
    for (int64_t factor = 2; factor <= step; ++factor) {
      while (step % factor == 0 && repeats_every(step / factor)) step /= factor;
    }
    // Below some size the windows no longer fit.
    const auto candidates = std::views::iota(int64_t{0}, ceil_div(example(), step));
    const auto is_valid = [&](int64_t steps_down) { return complaint(example() - steps_down * step).empty(); };
    const auto valid = static_cast<int64_t>(std::ranges::partition_point(candidates, is_valid) - candidates.begin());
    return {example() - (valid - 1) * step, step};
  }

 private:
  // Some distance at which valid extents recur; 0 if they do not.
  int64_t period() {
    if (repeats_every(example())) return example();
    const auto* found = std::ranges::find_if(kCommonPeriods, [&](int64_t step) { return repeats_every(step); });
    return found == std::end(kCommonPeriods) ? 0 : *found;
  }

  // Rounding can make a single neighbour valid by accident.
  bool repeats_every(int64_t step) {
    return complaint(example() + step).empty() && complaint(example() + 2 * step).empty();
  }

  const Model& model_;
  size_t axis_;
  Shape example_;
  std::map<int64_t, std::string> complaints_;  // By extent. Each costs a lowering of the whole model.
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
  for (const SizeRule& rule : size_rules()) {
    const int64_t lacking = std::max<int64_t>(at_least[size.size()] - rule.least, 0);
    if (rule.step == 0 && lacking > 0) return std::nullopt;
    size.push_back(rule.least + (lacking > 0 ? round_up(lacking, rule.step) : 0));
  }
  if (output_size(size)) return size;
  // The axes depend on each other, as when only their product is fixed.
  Shape example = inputs().front().example_size();
  if (std::ranges::equal(example, at_least, std::greater_equal<>())) return example;
  return std::nullopt;
}

std::vector<SizeRule> Model::size_rules() const {
  std::call_once(imported_->size_rules_found, [&] {
    for (int axis = 0; axis < inputs().front().spatial_rank(); ++axis) {
      imported_->size_rules.push_back(AxisProbe(*this, axis).rule());
    }
  });
  return imported_->size_rules;
}

}  // namespace ortrain
