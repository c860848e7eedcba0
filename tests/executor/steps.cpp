#include "tests/executor/steps.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "backends/cpu/backend.h"
#include "ops/dropout.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/max_pool.h"
#include "ops/movement.h"
#include "ops/normalize.h"
#include "ops/reduce.h"
#include "ops/resample.h"
#include "ops/update.h"
#include "runtime/error.h"
#include "tests/ops/reference.h"
#include "tests/support/support.h"

namespace ortrain::testing {
namespace {

class StepBuilder {
 public:
  explicit StepBuilder(uint64_t seed) : key_(mix(seed)) {}

  Step step;
  Graph& graph = step.graph;
  bool draws_inputs = true;
  bool has_kinks = true;

  int64_t pick(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(mix(key_ + ++draws_) % (high - low + 1));
  }

  ValueId input(const std::string& name, const Shape& shape, float low = -1) {
    ++draws_;
    if (draws_inputs) step.inputs[name] = random_tensor(shape, draws_, low);
    return graph.add_input(name, {shape}, 0, 1);
  }

  ValueId weight(const std::string& kind, const Shape& shape, float low, float high) {
    const std::string name = graph.layer + "/" + kind;
    step.variables[name] = random_tensor(shape, ++draws_, low, high);
    weights_.push_back(graph.add_variable(name, {shape}));
    return weights_.back();
  }

  ValueId convolution(ValueId x, int64_t channels, WindowAxis axis, bool bias = false, int64_t groups = 1) {
    const Shape shape = graph.shape(x);
    const Window window(shape.size() - 2, axis);
    Shape extents;
    for (int64_t extent : spatial_extents(shape)) extents.push_back(axis.strided_extent(extent, axis.pad));
    const Shape filter = activation_shape(channels, Shape(window.size(), axis.size), shape.back() / groups);
    const float bound = std::sqrt(3.0F * static_cast<float>(channels) / static_cast<float>(element_count(filter)));
    std::vector inputs{x, weight("weight", filter, -bound, bound)};
    if (bias) inputs.push_back(weight("bias", {channels}, -0.2F, 0.2F));
    return graph.add(Convolution(Convolution::Direction::forward, window, extents, groups, bias), inputs);
  }

  ValueId upsample(ValueId x, int64_t channels, WindowAxis axis) {
    const Shape shape = graph.shape(x);
    const Window window(shape.size() - 2, axis);
    Shape extents = spatial_extents(shape);
    for (int64_t& extent : extents) extent *= axis.stride;
    const Shape filter = activation_shape(shape.back(), Shape(window.size(), axis.size), channels);
    const std::vector inputs{x, weight("weight", filter, -0.4F, 0.4F), weight("bias", {channels}, -0.2F, 0.2F)};
    return graph.add(Convolution(Convolution::Direction::input_gradient, window, extents, 1, true), inputs);
  }

  ValueId pool(ValueId x, WindowAxis axis) {
    Shape extents = spatial_extents(graph.shape(x));
    for (int64_t& extent : extents) extent = axis.strided_extent(extent, axis.pad);
    return graph.add(MaxPool(Window(extents.size(), axis), extents), {x});
  }

  ValueId normalized(ValueId x, Statistics statistics, int64_t groups = 0) {
    const Shape channels{graph.shape(x).back()};
    const ValueId gamma = weight("scale", channels, 0.5F, 1.5F);
    const ValueId beta = weight("shift", channels, -0.3F, 0.3F);
    if (statistics == Statistics::none) return normalize(graph, x, {beta, gamma}, gamma, beta, 1e-5);
    const MeanAndVariance moments = mean_and_variance(graph, x, statistics, groups);
    if (statistics == Statistics::per_channel) {
      const ValueId moving = graph.add_variable(graph.layer + "/mean", {channels}, graph.values[gamma].name);
      step.variables[graph.values[moving].name] = Tensor(channels);
      const std::vector operands{moving, reshape(graph, moments.mean, channels)};
      graph.assignments.push_back({moving, map(graph, operands, [](Scalars v) { return 0.9 * v[0] + 0.1 * v[1]; })});
    }
    return normalize(graph, x, moments, gamma, beta, 1e-2);
  }

  ValueId rectified(ValueId x) {
    return map(graph, {x}, [&](Scalars v) { return has_kinks ? rectify(v[0]) : v[0].apply(Opcode::softplus); });
  }

  void train_towards_target(ValueId logits) {
    graph.layer = "loss";
    const ValueId target = input("target", graph.shape(logits), 0);
    const ValueId p = map(graph, {logits}, [](Scalars v) { return v[0].apply(Opcode::sigmoid); });
    const ValueId squares =
        sum_all(graph, map(graph, {logits, target}, [](Scalars v) { return (v[0] - v[1]) * (v[0] - v[1]); }));
    const std::vector sums{squares, sum_all(graph, multiply(graph, p, target)), sum_all(graph, add(graph, p, target))};
    const auto count = static_cast<double>(element_count(graph.shape(logits)));
    const ValueId loss = map(graph, sums, [&](Scalars v) { return v[0] / count + 1 - (2 * v[1] + 1) / (v[2] + 1); });
    graph.outputs.push_back({"loss", loss});

    const std::vector<ValueId> gradients = differentiate(graph, loss, weights_);
    graph.phase = Phase::update;
    const ValueId rate = graph.add_constant(Tensor::filled({}, 0.25));
    const ValueId one = graph.add_constant(Tensor::filled({}, 1));
    const ValueId number = graph.add_constant(Tensor::filled({}, 1, DType::f64));
    for (size_t i = 0; i < weights_.size(); ++i) {
      if (gradients[i] == kNoValue) continue;
      const Value about = graph.values[weights_[i]];
      graph.layer = about.name;
      const ValueId slot = graph.add_variable(about.name + "/momentum", about.type, about.name);
      step.variables[about.name + "/momentum"] = Tensor(about.type.shape);
      const auto update = std::make_shared<const Update>(UpdateRule{UpdateRule::Kind::momentum});
      const std::vector<ValueId> results = graph.add_node(update, {rate, one, number, gradients[i], weights_[i], slot});
      graph.assignments.insert(graph.assignments.end(), {{weights_[i], results[0]}, {slot, results[1]}});
    }
  }

 private:
  uint64_t key_;
  uint64_t draws_ = 0;
  std::vector<ValueId> weights_;
};

ValueId resized(Graph& graph, ValueId x, const Shape& extents) {
  const Shape shape = graph.shape(x);
  Resample::Maps maps(shape.size());
  for (size_t axis = 1; axis + 1 < shape.size(); ++axis) {
    AxisMap linear(shape[axis]);
    for (int64_t i = 0; i < extents[axis - 1]; ++i) {
      const float at = static_cast<float>(i * shape[axis]) / static_cast<float>(extents[axis - 1]);
      const auto left = static_cast<int64_t>(at);
      linear.append({{left, 1 - (at - left)}, {std::min(left + 1, shape[axis] - 1), at - left}});
    }
    maps[axis] = std::make_shared<const AxisMap>(linear);
  }
  return resample(graph, x, maps);
}

ValueId attention(StepBuilder& builder, ValueId x) {
  Graph& graph = builder.graph;
  const Shape shape = graph.shape(x);
  const ValueId tokens = reshape(graph, x, {shape[0], element_count(spatial_extents(shape)), shape.back()});
  if (builder.pick(0, 1) == 0) {
    const ValueId gram = graph.add(MatMul(false, false), {transpose(graph, tokens, {0, 2, 1}), tokens});
    return reshape(graph, graph.add(MatMul(false, false), {tokens, scale(graph, gram, 1.0 / graph.shape(tokens)[1])}),
                   shape);
  }
  const ValueId scores = graph.add(MatMul(false, true), {tokens, tokens});
  const ValueId weights =
      map(graph, {scores, log_sum_exp(graph, scores, {2})}, [](Scalars v) { return (v[0] - v[1]).apply(Opcode::exp); });
  return reshape(graph, graph.add(MatMul(false, false), {weights, tokens}), shape);
}

ValueId random_layer(StepBuilder& builder, ValueId x, ValueId earlier, ValueId key) {
  Graph& graph = builder.graph;
  const Shape shape = graph.shape(x);
  const Shape extents = spatial_extents(shape);
  const int channel_axis = static_cast<int>(shape.size()) - 1;
  const bool is_small = element_count(extents) <= 150;
  const auto any_axis = static_cast<int>(builder.pick(1, channel_axis - 1));
  const int64_t size = builder.pick(1, 4);
  const int64_t dilation = builder.pick(1, 2);
  switch (builder.pick(0, 14)) {
    case 0:
      return builder.convolution(x, builder.pick(1, 6), {size, builder.pick(1, 2), dilation, dilation * (size / 2)},
                                 true);
    case 1:
      return builder.convolution(x, shape.back(), {3, 1, 1, 1}, false, shape.back());
    case 2:
      return element_count(extents) <= 400
                 ? builder.upsample(x, builder.pick(2, 4), {builder.pick(2, 3), 2, 1, builder.pick(0, 1)})
                 : x;
    case 3:
      return builder.has_kinks ? builder.pool(x, {3, builder.pick(1, 2), 1, 1}) : x;
    case 4:
      return builder.rectified(builder.normalized(builder.convolution(x, 4, {3, 1, 1, 1}), Statistics::per_channel));
    case 5:
      return builder.normalized(x, Statistics::per_sample, builder.pick(0, 1));
    case 6:
      return concat(graph, {resized(graph, earlier, extents), x}, channel_axis);
    case 7:
      return add(graph, x, builder.convolution(x, shape.back(), {3, 1, 1, 1}));
    case 8: {
      Shape before(shape.size());
      before[any_axis] = builder.pick(0, 3);
      return pad(graph, x, before, before, static_cast<PadMode>(builder.pick(0, 3)));
    }
    case 9: {
      const ValueId pooled = builder.pick(0, 1) == 0 || !builder.has_kinks
                                 ? mean(graph, x, {any_axis})
                                 : reduce(graph, x, Combiner::max, {any_axis});
      return map(graph, {x, pooled}, [](Scalars v) { return v[0] * v[1].apply(Opcode::sigmoid); });
    }
    case 10:
      return graph.add(Dropout(0.25F, size), {x, key});
    case 11:
      return is_small ? attention(builder, x) : concat(graph, {x, x}, any_axis);
    case 12:
      return std::ranges::min(extents) > 4 ? builder.convolution(x, 3, {3}) : x;
    case 13: {
      std::vector<int> order = broadcast_links(shape, shape);
      std::swap(order[1], order[any_axis]);
      return add(graph, x, resized(graph, transpose(graph, x, order), extents));
    }
    default:
      return map(graph, {x}, [](Scalars v) { return v[0].apply(Opcode::tanh); });
  }
}

void subtract_initial_values(const Step& step, NamedTensors& results) {
  for (const auto& [name, before] : step.variables) {
    for (int64_t i = 0; i < before.size(); ++i) results[name].floats()[i] -= before.floats()[i];
  }
}

}  // namespace

Step unet_step(const UNetShape& shape) {
  StepBuilder builder(0);
  builder.draws_inputs = shape.has_inputs;
  Graph& graph = builder.graph;
  const auto block = [&](const std::string& name, ValueId x, int64_t channels) {
    for (const char* number : {"1", "2"}) {
      graph.layer = name + "/conv" + number;
      x = builder.convolution(x, channels, {3, 1, 1, 1});
      graph.layer = name + "/norm" + number;
      x = builder.rectified(builder.normalized(x, shape.batch_statistics ? Statistics::per_channel : Statistics::none));
    }
    return x;
  };
  ValueId x = builder.input("image", {shape.batch, shape.height, shape.width, 1});
  std::vector<ValueId> skips;
  for (int level = 0; level < shape.levels; ++level) {
    skips.push_back(block(text("down{}", level), x, shape.channels << level));
    x = builder.pool(skips.back(), {2, 2});
  }
  x = block("bottom", x, shape.channels << shape.levels);
  for (int level = shape.levels - 1; level >= 0; --level) {
    graph.layer = text("up{}/upsample", level);
    x = concat(graph, {skips[level], builder.upsample(x, shape.channels << level, {2, 2})}, 3);
    x = block(text("up{}", level), x, shape.channels << level);
  }
  graph.layer = "head";
  x = builder.convolution(x, 1, {1}, true);
  if (shape.train) {
    builder.train_towards_target(x);
  } else {
    graph.outputs.push_back({"prediction", x});
    graph.assignments.clear();
  }
  return builder.step;
}

Step random_step(uint64_t seed, bool has_kinks, int64_t least_batch) {
  StepBuilder builder(seed);
  builder.has_kinks = has_kinks;
  Graph& graph = builder.graph;
  // Every axis is long enough to be cut several times, but now and then one is shorter than a mesh.
  Shape extents(builder.pick(1, 3));
  const int64_t longest = std::array{60, 26, 11}[extents.size() - 1];
  for (int64_t& extent : extents)
    extent = builder.pick(0, 9) == 0 ? builder.pick(2, 4) : builder.pick(longest / 2, longest);
  const ValueId image =
      builder.input("image", activation_shape(builder.pick(least_batch, least_batch + 2), extents, builder.pick(1, 3)));
  const ValueId key = graph.add_input("key", {{}, DType::i64});
  builder.step.inputs["key"] = Tensor::filled({}, static_cast<double>(seed), DType::i64);
  graph.layer = "stem";
  std::vector values{builder.convolution(image, 3, {3, 1, 1, 1}, true)};
  for (int64_t layer = builder.pick(2, 8); layer > 0; --layer) {
    graph.layer = text("layer{}", layer);
    values.push_back(random_layer(builder, values.back(), values[builder.pick(0, std::ssize(values) - 1)], key));
  }
  graph.outputs.push_back({"prediction", values.back()});
  builder.train_towards_target(values.back());
  return builder.step;
}

std::unique_ptr<Backend> cpu_devices(int count) {
  std::vector<std::string> names;
  for (int device = 0; device < count; ++device) names.push_back(text("cpu:{}", device));
  return make_cpu_backend(names, {.direct_convolutions = true, .threads = 1});
}

NamedTensors outcome(const Step& step, Backend& backend, const Plan& plan, int runs) {
  Session session(backend, step.variables);
  const auto read = [&](const std::string& name, const Region& region, void* elements) {
    const Tensor& tensor = step.inputs.at(name);
    copy_box(region, tensor.data(), whole(tensor.shape()), elements, region, size_of(tensor.dtype()));
  };
  for (int run = 1; run < runs; ++run) session.start(plan, {read});
  NamedTensors results = session.run(plan, step.inputs);
  for (const auto& [name, before] : step.variables) results[name] = session.variable(name);
  subtract_initial_values(step, results);
  return results;
}

NamedTensors outcome(const Step& step, int devices, const PlanOptions& options) {
  const std::unique_ptr<Backend> backend = cpu_devices(devices);
  return outcome(step, *backend, make_plan(step.graph, *backend, options));
}

NamedTensors plain_outcome(const Step& step) {
  NamedTensors given = step.inputs;
  given.insert(step.variables.begin(), step.variables.end());
  const std::vector<Tensor> values = evaluate_reference(step.graph, given);
  NamedTensors results = step.variables;
  for (const Output& output : step.graph.outputs) results[output.name] = values[output.value];
  for (const auto [variable, value] : step.graph.assignments) results[step.graph.values[variable].name] = values[value];
  subtract_initial_values(step, results);
  return results;
}

void expect_same_outcome(const NamedTensors& got, const NamedTensors& expected, double tolerance) {
  ASSERT_EQ(got.size(), expected.size());
  for (const auto& [name, tensor] : expected) {
    // Some gradients are zero but for rounding, such as a bias's ahead of a normalisation.
    double largest_difference = 0;
    for (int64_t i = 0; i < tensor.size(); ++i) {
      largest_difference = std::max(largest_difference, std::fabs(got.at(name).at(i) - tensor.at(i)));
    }
    const double error = relative_error(got.at(name), tensor);
    EXPECT_TRUE(error < tolerance || (std::isfinite(error) && largest_difference < tolerance / 10))
        << name << " is off by " << error << ", and at most by " << largest_difference;
  }
}

}  // namespace ortrain::testing
