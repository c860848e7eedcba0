#include <gtest/gtest.h>

#include <algorithm>

#include "tests/models/text_model.h"

namespace ortrain::testing {
namespace {

using Names = std::vector<std::string>;

NamedTensors filters(const Names& names, int64_t channels = 2) {
  NamedTensors weights;
  for (const std::string& name : names) weights[name] = random_tensor({channels, channels, 1, 1}, weights.size());
  return weights;
}

Model saved_and_loaded(Model& model, const NamedTensors& variables) {
  const ScratchFolder folder;
  model.save(folder / "saved.onnx", [&](const std::string& name) { return variables.at(name); }, {{"key", "value"}});
  EXPECT_TRUE(is_valid_onnx(folder / "saved.onnx"));
  return Model(folder / "saved.onnx");
}

bool has_note(const Model& model, const char* words) {
  return std::ranges::any_of(model.notes(),
                             [&](const std::string& note) { return note.find(words) != std::string::npos; });
}

const ModelText kScaled{R"((float[1,2,2,2] x) => (float[1,2,2,2] y)
    <float[2,1,1] input_scale = {2,3}, float[2,1,1] gamma = {4,5}, float half = {0.5}, float[2,2] position = {1,2,3,4}>
    { a = Mul(x, input_scale) b = Conv(a, w) c = Mul(b, gamma) d = Mul(c, half) y = Add(d, position) })",
                        filters({"w"})};

TEST(Parameters, AChannelScaleTrainsOnlyBehindALayer) {
  EXPECT_EQ(trainable_names(load(kScaled)), (Names{"gamma", "w"}));
}

TEST(Parameters, APositionEmbeddingIsKnownByItsName) {
  const Model model = load({R"((float[1,2,2,2] x) => (float[1,2,2,2] y) <float[2,2] pos_embed = {1,2,3,4}>
      { a = Conv(x, w) y = Add(a, pos_embed) })",
                            filters({"w"})});
  EXPECT_EQ(trainable_names(model), (Names{"pos_embed", "w"}));
}

TEST(Parameters, GlobsSettleTheRest) {
  EXPECT_EQ(trainable_names(load(kScaled, {.freeze = {"*"}, .unfreeze = {"pos*", "w"}})), (Names{"position", "w"}));
  expect_error([] { load(kScaled, {.freeze = {"encoder.*"}}); }, {"encoder.*", "inspect"});
}

TEST(Parameters, WeightsAreFoundThroughArithmeticButStandInsAreNot) {
  const Model model = load({R"((float[1,2,2,2] x) => (float[1,2,2,2] y)
      <float epsilon = {0.1}, int64[3] groups = {0,2,-1}, float[2] ones = {1,1}, float[2] zeros = {0,0}>
      { n = ReduceL2(w) e = Add(n, epsilon) u = Div(w, e) c = Conv(x, u)
        r = Reshape(c, groups) i = InstanceNormalization(r, ones, zeros) s = Shape(c) y = Reshape(i, s) })",
                            filters({"w"})});
  EXPECT_EQ(trainable_names(model), Names{"w"});
}

ModelText fresh_batch_norms(const std::string& second) {
  return {R"((float[N,2,2,2] x) => (float[N,2,2,2] y) <float[2] ones = {1,1}, float[2] zeros = {0,0}>
      { a = Conv(x, w1) [one] b = BatchNormalization(a, ones, zeros, zeros, ones) )" +
              second + "}",
          filters({"w1", "w2"})};
}

TEST(Untying, MergedTensorsBecomeOneForEachUse) {
  for (const char* second :
       {"c = Conv(b, w2) y = BatchNormalization(c, ones, zeros, zeros, ones)",
        "s = Identity(ones) o = Identity(zeros) m = Identity(zeros) v = Identity(ones) c = Conv(b, w2) "
        "y = BatchNormalization(c, s, o, m, v)"}) {
    Model model = load(fresh_batch_norms(second));
    EXPECT_TRUE(has_note(model, "Untied 6"));
    EXPECT_EQ(trainable_names(model).size(), 6);
    const NamedTensors variables = model.take_variables();
    EXPECT_EQ(evaluate(model, variables, {counting({1, 2, 2, 2})}, {.batch_statistics = true}).assigned.size(), 4);
    const Model again = saved_and_loaded(model, variables);
    EXPECT_EQ(again.variable_names(), model.variable_names());
    EXPECT_TRUE(again.notes().empty());
  }
}

TEST(Untying, ALayerThatIsCalledTwiceStaysOne) {
  const Model model = load(fresh_batch_norms("c = Conv(b, w1) y = BatchNormalization(c, ones, zeros, zeros, ones)"));
  EXPECT_EQ(model.variable_names(), (Names{"one/moving_mean", "one/moving_variance", "ones", "w1", "zeros"}));
  EXPECT_EQ(model.bind({{1, 2, 2, 2}}, {.batch_statistics = true}).graph.assignments.size(), 2);
}

TEST(Untying, ASingleSlopeIsSharedOnPurposeUnlessItIsFresh) {
  const auto slopes = [](const std::string& value) {
    return trainable_names(load({"(float[1,2] x) => (float[1,2] y) <float[1] s = {" + value +
                                 "}> { a = PRelu(x, s) y = PRelu(a, s) }"}))
        .size();
  };
  EXPECT_EQ(slopes("0.31"), 1);
  EXPECT_EQ(slopes("0.25"), 2);
}

TEST(Untying, ScalesThatDifferByRoundingCountAsMerged) {
  const Model model = load({R"((float[1,2,2,2] x) => (float[1,2,2,2] y) <float[1,2,1,1] s = {0.9995004, 0.9995003}>
      { a = Conv(x, w1) b = Mul(a, s) c = Conv(b, w2) y = Mul(c, s) })",
                            filters({"w1", "w2"})});
  EXPECT_EQ(trainable_names(model).size(), 4);
}

TEST(Repairs, FrozenStatisticsAreUsedAndMomentumCanBeSet) {
  const ModelText text = fresh_batch_norms("y = Relu(b)");
  EXPECT_TRUE(
      load(text, {.freeze = {"one/*"}}).bind({{1, 2, 2, 2}}, {.batch_statistics = true}).graph.assignments.empty());
  Model model = load(text, {.bn_momentum = 1});
  const NamedTensors variables = model.take_variables();
  const Evaluation step = evaluate(model, variables, {counting({1, 2, 2, 2})}, {.batch_statistics = true});
  EXPECT_EQ(step.assigned.at("one/moving_mean").converted(DType::f32), Tensor({2}));
}

const ModelText kBare{R"((float[N,2,4,4] x) => (float[N,2,4,4] y) {
      [conv] a = Conv(x, w1) b = Relu(a) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b) c = Conv(p, w2)
      [up] u = ConvTranspose<strides=[2,2], output_padding=[1,1]>(c, w3) s = Add(u, b) [head] y = Conv(s, w4) })",
                      filters({"w1", "w2", "w3", "w4"}), 18, "tf2onnx"};

TEST(Repairs, RestoredBiasesChangeNothingUntilTrained) {
  EXPECT_TRUE(has_note(load(kBare), "--restore-biases"));
  Model model = load(kBare, {.restore_biases = true});
  NamedTensors variables = model.take_variables();
  EXPECT_TRUE(variables.contains("conv/bias"));
  const Tensor x = random_tensor({1, 2, 4, 4}, 3);
  const Tensor before = predict(load(kBare), x);
  EXPECT_EQ(evaluate(model, variables, {x}).outputs[0], before);
  variables.at("head/bias").set(0, 1);
  EXPECT_NEAR(predict(saved_and_loaded(model, variables), x).at(0), before.at(0) + 1, 1e-6);
}

TEST(Repairs, DropoutGoesAfterEachBlockOnce) {
  for (const int opset : {11, 18}) {
    ModelText text = kBare;
    text.opset = opset;
    Model model = load(text, {.dropout = 0.5});
    EXPECT_EQ(count_ops(model.bind({{1, 4, 4, 2}}, {.dropout = true}), "Dropout"), 3);
    EXPECT_EQ(model.bind({{1, 4, 4, 2}}).dropout_key, kNoValue);
    const ScratchFolder folder;
    const NamedTensors variables = model.take_variables();
    model.save(folder / "a.onnx", [&](const std::string& name) { return variables.at(name); });
    EXPECT_TRUE(is_valid_onnx(folder / "a.onnx"));
    EXPECT_EQ(count_ops(Model(folder / "a.onnx", {.dropout = 0.5}).bind({{1, 4, 4, 2}}, {.dropout = true}), "Dropout"),
              3);
  }
}

TEST(Repairs, ReinitializingIsSeededAndSparesWhatIsFrozen) {
  const ModelText text{"(float[1,50,2,2] x) => (float[1,50,2,2] y) { a = Conv(x, w1) y = Conv(a, w2) }",
                       filters({"w1", "w2"}, 50)};
  const auto drawn = [&](uint64_t seed) {
    return load(text, {.reinitialize = true, .seed = seed, .freeze = {"w1"}}).take_variables();
  };
  const NamedTensors variables = drawn(1);
  EXPECT_EQ(variables, drawn(1));
  EXPECT_NE(variables, drawn(2));
  EXPECT_EQ(variables.at("w1"), load(text).take_variables().at("w1"));
  double squares = 0;
  for (const float weight : variables.at("w2").floats()) squares += weight * weight;
  EXPECT_NEAR(squares / 2500, 2.0 / 50, 0.004);
}

TEST(Notes, FoldedBatchNormComesWithTheExportLine) {
  const Model model = load({R"((float[1,2,2,2] x) => (float[1,2,2,2] y) { y = Conv(x, "onnx::Conv_7") })",
                            filters({"onnx::Conv_7"}), 18, "pytorch"});
  EXPECT_TRUE(has_note(model, "TrainingMode.TRAINING"));
}

TEST(Saving, KeepsTypesAndOtherOutputsAndSetsForInference) {
  const ModelText text{R"((float16[N,2,2,2] x) => (float16[N,2,2,2] y, float16[N,2,2,2] other)
      <float rate = {0.5}, bool training = {1}> { other = Conv<pads=[0,1,0,1]>(x, w) y = Dropout(x, rate, training) })",
                       {{"w", random_tensor({2, 2, 1, 3}, 1).converted(DType::f16)}}};
  Model model = load(text, {.outputs = {"other"}});
  EXPECT_EQ(model.outputs().size(), 1);
  NamedTensors variables = model.take_variables();
  EXPECT_EQ(variables.at("w").shape(), (Shape{2, 1, 3, 2}));
  variables.at("w").set(1, 0.25);
  Model again = saved_and_loaded(model, variables);
  EXPECT_EQ(again.outputs().size(), 2);
  EXPECT_EQ(again.metadata().at("key"), "value");
  EXPECT_EQ(again.take_variables(), variables);
  expect_error([&] { load(text, {.outputs = {"mask"}}); }, {"'mask'", "'y', 'other'"});
}

TEST(Saving, AFailureLeavesTheEarlierFile) {
  const ScratchFolder folder;
  write_model(folder / "a.onnx", kScaled);
  const Model model(folder / "a.onnx");
  expect_error([&] { model.save(folder / "a.onnx", [](const std::string&) { return Tensor({7}); }); }, {"shape 7"});
  EXPECT_EQ(Model(folder / "a.onnx").take_variables(), load(kScaled).take_variables());
}

}  // namespace
}  // namespace ortrain::testing
