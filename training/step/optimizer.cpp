#include "training/step/optimizer.h"

#include <algorithm>
#include <limits>

#include "ops/elementwise.h"
#include "ops/reduce.h"
#include "ops/update.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

constexpr const char* kLearningRate = "optimizer/learning_rate";
constexpr const char* kShare = "optimizer/share";
constexpr const char* kBeginsStep = "optimizer/begins_step";
constexpr const char* kEndsStep = "optimizer/ends_step";

constexpr double kFirstLossScale = 65536;
constexpr double kCalmStepsToDouble = 2000;

struct Trained {
  ValueId weight = kNoValue;
  ValueId gradient = kNoValue;
  std::string layer;
  bool is_offset_or_scale = false;
};

// A variable of the weight's type that lives where the weight does.
ValueId add_slot(Graph& graph, ValueId weight, const std::string& role) {
  const Value value = graph.values[weight];
  return graph.add_variable(text("{}/{}", value.name, role), value.type, value.group);
}

// Gives the sum of the step's shares so far.
ValueId accumulate(Graph& graph, std::vector<Trained>& trained, ValueId share) {
  const ValueId begins = graph.add_input(kBeginsStep, {});
  const auto add_up = [&](ValueId sum, ValueId part) {
    const ValueId next = map(graph, {begins, sum, part}, [](Scalars x) { return x[0].select(x[2], x[1] + x[2]); });
    graph.assignments.push_back({sum, next});
    return next;
  };
  for (Trained& one : trained) {
    graph.layer = one.layer;
    one.gradient = add_up(add_slot(graph, one.weight, kGradientSumSlot), one.gradient);
  }
  graph.layer = "optimizer";
  return add_up(graph.add_variable("optimizer/share_sum", {}), share);
}

ValueId gradient_norm(Graph& graph, const std::vector<Trained>& trained) {
  ValueId total = kNoValue;
  for (const Trained& one : trained) {
    graph.layer = one.layer;
    const ValueId squares = sum_all(graph, map(graph, {one.gradient}, [](Scalars x) { return x[0] * x[0]; }));
    total = total == kNoValue ? squares : add(graph, total, squares);
  }
  graph.layer = "optimizer";
  return map(graph, {total}, [](Scalars x) { return x[0].apply(Opcode::sqrt); });
}

// Dynamic loss scaling. The state counts doublings, so that it may start as zero.
class LossScale {
 public:
  explicit LossScale(Graph& graph)
      : doublings_(graph.add_variable("optimizer/loss_scale_doublings", {})),
        calm_steps_(graph.add_variable("optimizer/calm_steps", {})),
        factor_(map(graph, {doublings_}, [](Scalars x) { return kFirstLossScale * power(2, x[0]); })) {}

  ValueId factor() const { return factor_; }

  // Gives the gradients' scale: the factor's inverse, or zero after an overflow.
  ValueId adapt(Graph& graph, ValueId norm, ValueId ends_step) const {
    const auto results = map_many(graph, {norm, ends_step, doublings_, calm_steps_, factor_},
                                  {DType::f32, DType::f32, DType::f32}, [](Scalars x) {
                                    const Scalar finite = x[0] <= std::numeric_limits<float>::max();
                                    const Scalar calm = finite * (x[3] + 1);
                                    const Scalar doubles = kCalmStepsToDouble <= calm;
                                    return std::vector{x[1] * finite / x[4], x[2] + x[1] * (doubles + finite - 1),
                                                       x[1].select(calm * (1 - doubles), x[3])};
                                  });
    graph.assignments.push_back({doublings_, results[1]});
    graph.assignments.push_back({calm_steps_, results[2]});
    return results[0];
  }

 private:
  ValueId doublings_;
  ValueId calm_steps_;
  ValueId factor_;
};

ValueId clipped(Graph& graph, ValueId gradient_scale, ValueId norm, double limit) {
  return map(graph, {gradient_scale, norm}, [&](Scalars x) { return x[0] * minimum(limit / (x[1] * x[0] + 1e-6), 1); });
}

// Counts the updates that are not skipped, this one included.
ValueId count_update(Graph& graph, ValueId gradient_scale) {
  const ValueId updates = graph.add_variable("optimizer/updates", {{}, DType::f64});
  const ValueId next = map_many(graph, {updates, gradient_scale}, {DType::f64},
                                [](Scalars x) { return std::vector{x[0] + (0 < x[1])}; })[0];
  graph.assignments.push_back({updates, next});
  return next;
}

// Adds each weight's update. Its scalars are those of the op Update.
class Updater {
 public:
  Updater(Graph& graph, const OptimizerOptions& options, ValueId gradient_scale)
      : graph_(graph),
        options_(options),
        rates_{{1, graph.add_input(kLearningRate, {})}},
        gradient_scale_(gradient_scale),
        updates_(count_update(graph, gradient_scale)) {}

  void add(const Trained& one) {
    graph_.layer = "optimizer";
    const ValueId rate = rate_for(graph_.values[one.weight].name);
    graph_.layer = one.layer;
    UpdateRule rule = rule_of(options_);
    if (!options_.decays_biases && one.is_offset_or_scale) rule.weight_decay = rule.decoupled_weight_decay = 0;
    std::vector<ValueId> state = {one.weight};
    if (rule.slots() > 0) state.push_back(add_slot(graph_, one.weight, "first_moment"));
    if (rule.slots() > 1) state.push_back(add_slot(graph_, one.weight, "second_moment"));
    // Taken before the update, which may then overwrite the weight.
    const ValueId offset = options_.average_decay > 0 ? add_slot(graph_, one.weight, kAverageSlot) : kNoValue;
    const ValueId average = offset != kNoValue ? ortrain::add(graph_, offset, one.weight) : kNoValue;

    std::vector<ValueId> inputs = {rate, gradient_scale_, updates_, one.gradient};
    inputs.insert(inputs.end(), state.begin(), state.end());
    const std::vector<ValueId> next = options_.nesterov ? nesterov(rule, std::move(inputs))
                                                        : graph_.add_node(std::make_shared<const Update>(rule), inputs);
    for (size_t i = 0; i < state.size(); ++i) graph_.assignments.push_back({state[i], next[i]});
    if (offset == kNoValue) return;
    // As in PyTorch, the average begins with the weights after the first update.
    graph_.assignments.push_back(
        {offset, map(graph_, {offset, average, next[0], gradient_scale_, updates_}, [&](Scalars x) {
           return (0 < x[3]).select((1 < x[4]) * options_.average_decay * (x[1] - x[2]), x[0]);
         })});
  }

 private:
  ValueId rate_for(const std::string& weight) {
    double factor = 1;
    for (const RateScale& scale : options_.rate_scales) {
      if (matches_glob(scale.glob, weight)) factor = scale.factor;
    }
    if (!rates_.contains(factor)) rates_[factor] = scale(graph_, rates_.at(1), factor);
    return rates_.at(factor);
  }

  std::vector<ValueId> nesterov(const UpdateRule& rule, std::vector<ValueId> inputs) {
    inputs.erase(inputs.begin() + 2);  // The count of updates, which would make it float64.
    return map_many(graph_, inputs, {DType::f32, DType::f32}, [&](Scalars x) {
      const Scalar direction = x[2] * x[1] + rule.weight_decay * x[3];
      const Scalar velocity = rule.beta1 * x[4] + direction;
      const Scalar applies = 0 < x[1];
      return std::vector{applies.select(x[3] - x[0] * (direction + rule.beta1 * velocity), x[3]),
                         applies.select(velocity, x[4])};
    });
  }

  Graph& graph_;
  const OptimizerOptions& options_;
  std::map<double, ValueId> rates_;  // By factor.
  ValueId gradient_scale_;
  ValueId updates_;
};

// A vector, or one with further axes of extent 1 that is no kernel.
bool is_offset_or_scale(const Graph& graph, const Uses& uses, ValueId weight) {
  const Shape shape = graph.shape(weight);
  const auto is_cheap = [&](int node) { return graph.nodes[node].op->is_cheap(); };
  return shape.size() <= 1 ||
         (element_count(shape) == std::ranges::max(shape) && std::ranges::all_of(uses.consumers[weight], is_cheap));
}

std::vector<Trained> backward_pass(Graph& graph, ValueId loss, const std::vector<ValueId>& weights, ValueId seed) {
  const Uses uses(graph);
  const std::vector<ValueId> gradients = differentiate(graph, loss, weights, seed);
  std::vector<Trained> trained;
  // The last layers' gradients are ready first.
  for (size_t i = weights.size(); i-- > 0;) {
    if (gradients[i] == kNoValue) continue;
    trained.push_back({weights[i], gradients[i], graph.nodes[uses.consumers[weights[i]].front()].layer,
                       is_offset_or_scale(graph, uses, weights[i])});
  }
  return trained;
}

}  // namespace

void validate(const OptimizerOptions& options) {
  const auto require_fraction = [](const char* name, double value) {
    if (!(value >= 0 && value < 1)) fail("{} is {}, but must be at least 0 and below 1.", name, value);
  };
  require_fraction("--momentum", options.momentum);
  require_fraction("--beta1", options.beta1);
  require_fraction("--beta2", options.beta2);
  if (options.momentum != 0 && options.kind != OptimizerKind::sgd) {
    fail("--momentum is for --optimizer sgd. Adam's counterpart is --beta1.");
  }
  require_fraction("--ema", options.average_decay);
  if (options.nesterov && options.momentum == 0) fail("--nesterov needs a --momentum, such as 0.9.");
  for (const RateScale& scale : options.rate_scales) {
    if (!(scale.factor >= 0)) fail("the factor in --lr-scale {}={} may not be negative.", scale.glob, scale.factor);
  }
  if (!(options.epsilon > 0)) fail("--epsilon must be positive.");
  if (!(options.weight_decay.value_or(0) >= 0)) fail("--weight-decay may not be negative.");
  if (!(options.clip_norm >= 0)) fail("--clip-norm may not be negative.");
  if (options.accumulate < 1) fail("--accumulate must be at least 1.");
}

UpdateRule rule_of(const OptimizerOptions& options) {
  UpdateRule rule;
  if (options.kind == OptimizerKind::sgd) {
    rule.kind = options.momentum == 0 ? UpdateRule::Kind::sgd : UpdateRule::Kind::momentum;
    rule.beta1 = options.momentum;
  } else {
    rule = {UpdateRule::Kind::adam, static_cast<float>(options.beta1), static_cast<float>(options.beta2),
            static_cast<float>(options.epsilon)};
  }
  if (options.kind == OptimizerKind::adamw) {
    rule.decoupled_weight_decay = options.weight_decay.value_or(0.01);
  } else {
    rule.weight_decay = options.weight_decay.value_or(0);
  }
  return rule;
}

NamedTensors OptimizerControls::inputs() const {
  return {{kLearningRate, Tensor::filled({}, learning_rate)},
          {kShare, Tensor::filled({}, share)},
          {kBeginsStep, Tensor::filled({}, begins_step)},
          {kEndsStep, Tensor::filled({}, ends_step)}};
}

size_t add_optimizer(Graph& graph, ValueId loss, const std::vector<ValueId>& weights, const OptimizerOptions& options,
                     bool scale_loss, ValueId mass) {
  check(options.kind != OptimizerKind::lbfgs, "L-BFGS is no element-wise rule");
  const bool accumulates = options.accumulate > 1;
  graph.layer = "optimizer";
  for (const RateScale& scale : options.rate_scales) {
    if (std::ranges::none_of(weights, [&](ValueId id) { return matches_glob(scale.glob, graph.values[id].name); }))
      fail("--lr-scale: no weight that trains is named like '{}'. `ortrain inspect` lists the names.", scale.glob);
  }
  std::optional<LossScale> loss_scale;
  ValueId share = accumulates ? graph.add_input(kShare, {}) : kNoValue;
  if (accumulates && mass != kNoValue && !options.by_size) share = multiply(graph, share, mass);
  ValueId seed = share;
  if (scale_loss) {
    loss_scale.emplace(graph);
    seed = accumulates ? multiply(graph, seed, loss_scale->factor()) : loss_scale->factor();
  }
  std::vector<Trained> trained = backward_pass(graph, loss, weights, seed);
  if (trained.empty()) return 0;

  graph.phase = Phase::update;
  const ValueId shares = accumulates ? accumulate(graph, trained, share) : kNoValue;
  graph.layer = "optimizer";
  ValueId gradient_scale = accumulates ? graph.add_input(kEndsStep, {}) : graph.add_constant(Tensor::filled({}, 1));
  const ValueId norm = scale_loss || options.clip_norm > 0 ? gradient_norm(graph, trained) : kNoValue;
  if (loss_scale) gradient_scale = loss_scale->adapt(graph, norm, gradient_scale);
  if (accumulates)
    gradient_scale = map(graph, {gradient_scale, shares}, [](Scalars x) { return x[0] / maximum(x[1], 1e-12); });
  if (options.clip_norm > 0) gradient_scale = clipped(graph, gradient_scale, norm, options.clip_norm);
  Updater updater(graph, options, gradient_scale);
  for (const Trained& one : trained) updater.add(one);
  return trained.size();
}

}  // namespace ortrain
