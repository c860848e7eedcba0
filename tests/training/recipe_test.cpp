// Expected values are PyTorch's, computed in float64.
#include <gtest/gtest.h>

#include <cmath>

#include "backends/cpu/backend.h"
#include "executor/session.h"
#include "ops/reduce.h"
#include "tests/support/support.h"
#include "training/step/lbfgs.h"
#include "training/step/metrics.h"
#include "training/step/optimizer.h"
#include "training/step/rate_schedule.h"

namespace ortrain {
namespace {

using testing::expect_error;

const std::vector<float> kLogits = {0.5, -1, 2, 1.5, 0.25, -0.75, -2, 0, 1, 0.1, 3, -0.4};
const std::vector<float> kOneHot = {0, 0, 1, 0, 1, 0, 1, 0, 0, 0, 1, 0};

// The outputs of a graph that `finish` makes of those logits and targets, with the samples over two devices.
NamedTensors run_on_logits(int64_t channels, const std::vector<float>& counted,
                           const std::function<void(Graph&, const Prediction&, const Target&)>& finish) {
  const Shape shape = {12 / channels, channels};
  NamedTensors inputs = {{"logits", Tensor(shape, kLogits)}, {"target", Tensor(shape, kOneHot)}};
  Graph graph;
  const ValueId logits = graph.add_input("logits", {shape}, 0);
  Target target{graph.add_input("target", {shape}, 0)};
  if (!counted.empty()) {
    inputs["counted"] = Tensor({shape[0], 1}, counted);
    target.counted = graph.add_input("counted", inputs["counted"].type(), 0);
  }
  finish(graph, {logits, logits, channels == 1 ? Link::sigmoid : Link::softmax, channels > 1}, target);
  const auto backend = make_cpu_backend({"cpu:0", "cpu:1"}, {});
  return Session(*backend, {}).run(make_plan(graph, *backend, {.strategy = Strategy::data}), inputs);
}

BatchLoss loss_of(Graph& graph, const Loss& loss, const Prediction& prediction, const Target& target) {
  BatchLoss sum;
  add_loss(graph, loss, prediction, target, sum);
  return sum;
}

struct LossCase {
  const char* loss;
  int64_t channels;
  std::array<double, 3> expected;  // The loss, and the gradients of the first and the last logit.
  std::vector<double> class_weights;
  std::vector<float> counted;
};

TEST(Loss, ValuesAndGradientsArePyTorchs) {
  const std::vector<LossCase> cases = {
      {"ce", 3, {1.313925, 0.0438226, 0.007665697}},
      {"ce", 3, {1.236441, 0.01593549, 0.0111501}, {1, 2, 0.5}},
      {"ce", 3, {1.22501, 0.05843013, 0.01022093}, {}, {1, 0, 1, 1}},
      {"dice", 3, {0.3971531, 0.02183016, 0.004592741}},
      {"dice", 3, {0.3754987, 0.01135771, 0.005395769}, {1, 2, 0.5}},
      {"jaccard", 3, {0.4564306, 0.02163287, 0.005022836}},
      {"focal", 3, {1.031622, 0.005576813, 0.0001474714}},
      {"mse", 3, {1.649583, 0.08333333, -0.06666667}},
      {"l1", 3, {1, 0.08333333, -0.08333333}},
      {"ce + 0.5*dice", 3, {1.512502, 0.05473768, 0.009962068}},
      {"bce", 3, {0.7033339, 0.02862047, 0.004974408}},
      {"bce", 1, {0.7931522, 0.05187161, 0.03344269}},
      {"bce", 1, {1.272883, 0.05187161, 0.03344269}, {1, 3}},
      {"dice", 1, {0.4847416, 0.01034769, 0.01057917}},
      {"focal", 1, {0.3752074, 0.04384599, 0.01363012}},
  };
  for (const LossCase& one : cases) {
    SCOPED_TRACE(one.loss);
    const NamedTensors got =
        run_on_logits(one.channels, one.counted, [&](Graph& graph, const auto& prediction, const auto& target) {
          const ValueId loss = loss_of(graph, {parse_loss(one.loss), one.class_weights}, prediction, target).value;
          graph.outputs = {{"loss", loss}, {"gradient", differentiate(graph, loss, {prediction.logits}).front()}};
        });
    EXPECT_NEAR(got.at("loss").at(0), one.expected[0], 2e-6);
    EXPECT_NEAR(got.at("gradient").at(0), one.expected[1], 1e-6);
    EXPECT_NEAR(got.at("gradient").at(11), one.expected[2], 1e-6);
  }
}

TEST(Loss, WrongSumsAreExplained) {
  EXPECT_EQ(to_string(parse_loss("bce + 0.25 * dice")), "bce+0.25*dice");
  expect_error([] { parse_loss("bce+iou"); }, {"'iou'", "jaccard"});
  expect_error([] { parse_loss("bce+"); }, {"no loss"});
  expect_error([] { parse_loss("-1*dice"); }, {"positive"});
}

TEST(Metrics, CountOnlyThePositionsThatCount) {
  const NamedTensors outputs =
      run_on_logits(3, {1, 1, 0, 1}, [](Graph& graph, const auto& prediction, const auto& target) {
        output_loss(graph, loss_of(graph, {}, prediction, target), target);
        output_class_sums(graph, prediction, target);
      });
  Tally tally;
  tally.add(outputs, 4);
  tally.add(outputs, 4);
  // Predicted 2, 0, 1 against 2, 1, 1.
  const Scores scores = tally.scores();
  EXPECT_EQ(scores.samples, 8);
  EXPECT_NEAR(scores.loss, outputs.at(kLossOutput).at(0), 1e-6);
  EXPECT_DOUBLE_EQ(scores.classes[0].iou, 0);
  EXPECT_DOUBLE_EQ(scores.classes[1].dice, 2.0 / 3);
  EXPECT_DOUBLE_EQ(scores.overall->iou, 0.5);
  EXPECT_DOUBLE_EQ(scores.overall->accuracy, 2.0 / 3);
  EXPECT_DOUBLE_EQ(scores.foreground->iou, 0.75);
  EXPECT_FALSE(scores.constant_predictions);
}

TEST(Metrics, PsnrFollowsFromTheSquaredError) {
  Tally tally;
  tally.add(run_on_logits(3, {},
                          [](Graph& graph, const auto& prediction, const auto& target) {
                            output_loss(graph, loss_of(graph, {parse_loss("l1")}, prediction, target), target);
                            output_squared_error(graph, prediction, target);
                          }),
            4);
  EXPECT_NEAR(*tally.scores().psnr, -10 * std::log10(1.649583), 1e-5);
}

// Descends on sum((w * x - 1)^2) from w = (1, -2).
class Descent {
 public:
  explicit Descent(const OptimizerOptions& options, bool scale_loss = false) {
    Graph graph;
    const ValueId w = graph.add_variable("w", {{2}});
    const ValueId misses = map(graph, {w, graph.add_input("x", {{2}})}, [](Scalars v) { return v[0] * v[1] - 1; });
    graph.outputs = {{"loss", sum_all(graph, multiply(graph, misses, misses))}};
    add_optimizer(graph, graph.outputs.front().value, {w}, options, scale_loss);
    plan_ = make_plan(graph, *backend_, {});
  }

  Tensor step(const std::vector<float>& x, const OptimizerControls& controls = {.learning_rate = 0.1}) {
    NamedTensors inputs = controls.inputs();
    inputs["x"] = Tensor({2}, x);
    session_.run(plan_, inputs);
    return variable("w");
  }
  Tensor variable(const std::string& name) { return session_.variable(name); }

 private:
  std::unique_ptr<Backend> backend_ = make_cpu_backend({"cpu:0"}, {});
  Session session_{*backend_, {{"w", Tensor({2}, {1, -2})}}};
  Plan plan_;
};

TEST(Optimizer, ThreeStepsArePyTorchsWithOrWithoutLossScaling) {
  const std::vector<std::pair<OptimizerOptions, std::vector<float>>> cases = {
      {{.kind = OptimizerKind::sgd}, {0.12, 0.28}},
      {{.kind = OptimizerKind::sgd, .momentum = 0.9, .weight_decay = 0.05}, {-2.034495, 3.442773}},
      {{.kind = OptimizerKind::adam}, {0.8596582, -1.753776}},
      {{.kind = OptimizerKind::adamw, .weight_decay = 0.2}, {0.8029515, -1.642043}},
      {{.kind = OptimizerKind::sgd, .clip_norm = 1.5}, {0.7840466, -1.703521}},
  };
  for (const auto& [options, expected] : cases) {
    for (const bool scale_loss : {false, true}) {
      Descent descent(options, scale_loss);
      descent.step({1, 2});
      descent.step({-3, 0.5});
      EXPECT_LT(testing::relative_error(descent.step({2, 1}), Tensor({2}, expected)), 1e-5)
          << static_cast<int>(options.kind);
    }
  }
}

TEST(Optimizer, AccumulationWeighsBatchesByTheirShare) {
  Descent descent({.kind = OptimizerKind::sgd, .accumulate = 2});
  EXPECT_EQ(descent.step({1, 2}, {0.1, 0.75, true, false}), Tensor({2}, {1, -2}));
  // The gradients are (0, -20) and (24, -2).
  const Tensor moved = descent.step({-3, 0.5}, {0.1, 0.25, false, true});
  EXPECT_LT(testing::relative_error(moved, Tensor({2}, {0.4, -0.45})), 1e-6);
  EXPECT_EQ(descent.step({0, 0}, {0.1, 1, true, true}), moved);
}

TEST(Optimizer, AnOverflowSkipsTheStepAndHalvesTheLossScale) {
  Descent descent({}, true);
  EXPECT_EQ(descent.step({1e30F, 1}), Tensor({2}, {1, -2}));
  EXPECT_EQ(descent.variable("optimizer/loss_scale_doublings").at(0), -1);
  EXPECT_LT(testing::relative_error(descent.step({2, 1}), Descent({}).step({2, 1})), 1e-6);
}

TEST(Schedule, RatesArePyTorchs) {
  const std::vector<std::pair<Schedule, std::vector<double>>> cases = {
      {{.rate = 0.1, .kind = ScheduleKind::cosine, .least_rate = 0.01},
       {0.1, 0.09140576, 0.06890576, 0.04109424, 0.01859424}},
      {{.rate = 0.1, .kind = ScheduleKind::poly}, {0.1, 0.08180521, 0.06314459, 0.04383833, 0.02349238}},
      {{.rate = 0.1, .kind = ScheduleKind::step, .factor = 0.5, .every = 2}, {0.1, 0.1, 0.05, 0.05, 0.025}},
      {{.rate = 0.1, .warmup_steps = 4}, {0.025, 0.05, 0.075, 0.1, 0.1}},
  };
  for (const auto& [schedule, rates] : cases) {
    for (int64_t i = 0; i < 5; ++i) EXPECT_NEAR(learning_rate(schedule, {i, 5, i}), rates[i], 1e-8);
  }
}

TEST(Schedule, PlateauCutsWhenPyTorchDoes) {
  Plateau plateau;
  std::vector<int64_t> cuts;
  for (const double loss : {1.0, 0.9, 0.95, 0.9, 0.8, 0.85, 0.81}) {
    plateau.observe(loss, 1);
    cuts.push_back(plateau.cuts);
  }
  EXPECT_EQ(cuts, (std::vector<int64_t>{0, 0, 0, 1, 1, 1, 2}));
}

TEST(Lbfgs, FindsTheFloorOfRosenbrocksValley) {
  const Differentiable rosenbrock = [](const Tensor& point) {
    const float x = point.floats()[0];
    const float gap = point.floats()[1] - x * x;
    return LossAndGradient{(1 - x) * (1 - x) + 100 * gap * gap, Tensor({2}, {2 * (x - 1) - 400 * x * gap, 200 * gap})};
  };
  Lbfgs lbfgs(rosenbrock, 5);
  Tensor point({2}, {-1.2, 1});
  LossAndGradient here = rosenbrock(point);
  int steps = 0;
  while (steps < 200 && lbfgs.step(point, here, 1)) ++steps;
  EXPECT_LT(steps, 200);
  EXPECT_LT(testing::relative_error(point, Tensor({2}, {1, 1})), 1e-3);
}

}  // namespace
}  // namespace ortrain
