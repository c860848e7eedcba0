#include <gtest/gtest.h>

#include "models/summary.h"
#include "models/unet.h"
#include "runtime/error.h"
#include "tests/models/text_model.h"

namespace ortrain::testing {
namespace {

// Writes a model as an exporter would for a fixed batch, height and width.
using Exporter = std::function<std::string(int64_t n, int64_t h, int64_t w)>;

void expect_same_as_exported_anew(const Exporter& exporter, const Shape& input, const NamedTensors& weights = {}) {
  const Tensor x = random_tensor(input, 1);
  const Tensor expected = predict(load({exporter(3, 12, 20), weights}), x);
  for (const int64_t batch : {1, 2}) {
    for (const int64_t width : {4, 8}) {
      EXPECT_LT(relative_error(predict(load({exporter(batch, 8, width), weights}), x), expected), 1e-6);
    }
  }
}

TEST(BakedSizes, AReshapeThatStandsForATranspose) {
  const auto exporter = [](int64_t, int64_t h, int64_t w) {
    return text(
        R"((float[N,{0},{1},1] x) => (float[N,{0},{1},1] y) <int64[4] a = {{-1,1,{0},{1}}}, int64[4] b = {{-1,{0},{1},1}}>
        {{ r = Reshape(x, a) c = Conv<pads=[1,1,1,1]>(r, k) y = Reshape(c, b) }})",
        h, w);
  };
  const NamedTensors weights{{"k", random_tensor({1, 1, 3, 3}, 2)}};
  expect_same_as_exported_anew(exporter, {3, 12, 20, 1}, weights);
  const Model model = load({exporter(1, 8, 4), weights});
  EXPECT_EQ(model.inputs()[0].layout, Layout::channels_last);
  EXPECT_EQ(model.outputs()[0].layout, Layout::channels_last);
  EXPECT_EQ(count_ops(model.bind({{2, 6, 6, 1}}), "Reshape"), 0);
}

TEST(BakedSizes, AResizeToTheSizeOfAnEarlierTensor) {
  const auto exporter = [](int64_t n, int64_t h, int64_t w) {
    return text(R"((float[{0},2,{1},{2}] x) => (float[] y) <int64[4] s = {{{0},2,{1},{2}}}> {{
        g = GlobalAveragePool(x) a = Resize(g, "", "", s)
        p = MaxPool<kernel_shape=[3,3], strides=[3,3]>(x) b = Resize<mode="linear">(p, "", "", s)
        e = Expand(g, s) y = Concat<axis=1>(a, b, e) }})",
                n, h, w);
  };
  expect_same_as_exported_anew(exporter, {3, 2, 12, 20});
}

TEST(BakedSizes, APoolingPyramidKeepsItsBins) {
  const auto exporter = [](int64_t n, int64_t h, int64_t w) {
    return text(R"((float[{0},2,{1},{2}] x) => (float[] y) {{ a = AveragePool<kernel_shape=[{1},{2}]>(x)
        b = AveragePool<kernel_shape=[{3},{4}], strides=[{3},{4}]>(x) y = Add(a, b) }})",
                n, h, w, h / 2, w / 2);
  };
  expect_same_as_exported_anew(exporter, {3, 2, 12, 20});
}

TEST(BakedSizes, AttentionOverPixels) {
  const auto exporter = [](int64_t n, int64_t h, int64_t w) {
    return text(R"((float[{0},4,{1},{2}] x) => (float[] y)
        <int64[3] flat = {{{0},4,{3}}}, int64[3] heads = {{{4},2,{3}}}, int64[4] image = {{{0},4,{1},{2}}}> {{
        f = Reshape(x, flat) q = Reshape(f, heads) t = Transpose<perm=[0,2,1]>(q) s = MatMul(t, q) a = Softmax(s)
        o = MatMul(q, a) b = Reshape(o, flat) y = Reshape(b, image) }})",
                n, h, w, h * w, 2 * n);
  };
  expect_same_as_exported_anew(exporter, {3, 4, 12, 20});
}

TEST(BakedSizes, AttentionWithTheBatchInSecondPlace) {
  const auto exporter = [](int64_t n, int64_t h, int64_t w) {
    return text(R"((float[{0},4,{1},{2}] x) => (float[] y) <int64[3] flat = {{{0},4,{3}}}, int64[3] cut = {{{3},{4},2}},
        int64[4] heads = {{{0},2,{3},2}}, int64[2] rows = {{{5},4}}, int64[3] tokens = {{{3},{0},4}}> {{
        f = Reshape(x, flat) s = Transpose<perm=[2,0,1]>(f) c = Reshape(s, cut) t = Transpose<perm=[1,0,2]>(c)
        q = Reshape(t, heads) a = Softmax<axis=2>(q) p = Transpose<perm=[2,0,1,3]>(a) r = Reshape(p, rows)
        m = MatMul(r, k) o = Reshape(m, tokens) y = Transpose<perm=[1,2,0]>(o) }})",
                n, h, w, h * w, 2 * n, h * w * n);
  };
  expect_same_as_exported_anew(exporter, {3, 4, 12, 20}, {{"k", random_tensor({4, 4}, 2)}});
}

TEST(BakedSizes, ACropKeepsItsMarginsAndASelectionItsPlace) {
  const auto exporter = [](int64_t n, int64_t h, int64_t w) {
    return text(R"((float[{0},1,{1},{2}] x) => (float[] y)
        <int64[2] starts = {{2,0}}, int64[2] ends = {{{3},1}}, int64[2] axes = {{2,3}}>
        {{ y = Slice(x, starts, ends, axes) }})",
                n, h, w, h - 2);
  };
  expect_same_as_exported_anew(exporter, {3, 1, 12, 20});
}

TEST(BakedSizes, TheOutputShapeOfATransposedConvolution) {
  const auto exporter = [](int64_t n, int64_t h, int64_t w) {
    return text(
        "(float[{},1,{},{}] x) => (float[] y) {{ y = ConvTranspose<strides=[2,2], output_shape=[{},{}]>(x, k) }}", n, h,
        w, 2 * h, 2 * w);
  };
  expect_same_as_exported_anew(exporter, {3, 1, 12, 20}, {{"k", random_tensor({1, 2, 3, 3}, 2)}});
}

TEST(BakedSizes, AModelWithFreeSizesIsTakenAtItsWord) {
  const Model model =
      load({R"((float[1,1,H,W] x) => (float[] y) <int64[2] s = {512,512}> { y = Resize<axes=[2,3]>(x, "", "", s) })"});
  const BoundModel bound = model.bind({{2, 10, 10, 1}});
  EXPECT_EQ(bound.graph.shape(bound.outputs[0].value), (Shape{2, 512, 512, 1}));
}

TEST(ValidSizes, ADenseLayerBakesTheSizeIn) {
  const Model model = load({R"((float[1,1,6,4] x) => (float[1,2] y) <int64[2] s = {-1,24}>
      { p = MaxPool<kernel_shape=[1,1]>(x) f = Reshape(p, s) [dense] y = MatMul(f, w) })",
                            {{"w", random_tensor({24, 2}, 1)}}});
  EXPECT_EQ(model.valid_size({3, 3}), (Shape{6, 4}));
  EXPECT_EQ(model.valid_size({12, 4}), std::nullopt);
  const SizeRule rule = model.size_rules()[0];
  EXPECT_EQ(to_string(rule), "6 only");
  EXPECT_NE(rule.baked_in.find("'dense'"), std::string::npos);
  EXPECT_NO_THROW(model.bind(model.input_shapes(5, {6, 4})));
}

TEST(ValidSizes, FurtherInputsFollowTheFirst) {
  const Model model =
      load({R"((float[N,2,H,W] x, float[N,1,H,W] mask, float[N,1] gain) => (float[] y) <int64[2] a = {2,3}>
      { g = Unsqueeze(gain, a) m = Mul(x, mask) y = Mul(m, g) })"});
  EXPECT_EQ(model.input_shapes(3, {5, 7}), (std::vector<Shape>{{3, 5, 7, 2}, {3, 5, 7, 1}, {3, 1}}));
  expect_error([&] { model.bind({{3, 5, 7, 4}, {3, 5, 7, 1}, {3, 1}}); }, {"'x'", "2 channels", "4"});
}

Model unet(const UNetOptions& options) {
  const ScratchFolder folder;
  write_unet(folder / "unet.onnx", options);
  EXPECT_TRUE(is_valid_onnx(folder / "unet.onnx"));
  return Model(folder / "unet.onnx");
}

TEST(UNet, TakesMultiplesOfItsStride) {
  const Model model = unet({.depth = 3, .filters = 2});
  EXPECT_EQ(model.valid_size({17, 40}), (Shape{24, 40}));
  EXPECT_EQ(to_string(model.size_rules()[1]), "multiples of 8");
  expect_error([&] { model.bind({{1, 17, 40, 1}}); }, {"up0.concat", "17"});
}

TEST(UNet, UnpaddedIsTheOriginal) {
  const Model model =
      unet({.classes = 2, .filters = 2, .normalization = UNetOptions::Normalization::none, .padded = false});
  EXPECT_EQ(model.output_size({572, 572}), (Shape{388, 388}));
  const Summary summary = summarize(model);
  EXPECT_EQ(to_string(summary.size_rules[0]), "188 + 16k");
  EXPECT_EQ(summary.receptive_field, (Shape{204, 204}));
}

TEST(UNet, EveryVariantRunsWithoutTransposes) {
  using enum UNetOptions::Normalization;
  using enum UNetOptions::Upsampling;
  const UNetOptions variants[] = {
      {.channels = 3, .classes = 2, .depth = 1, .filters = 2, .dropout = 0.5, .attention = true, .probabilities = true},
      {.depth = 1,
       .filters = 16,
       .dimensions = 1,
       .normalization = group,
       .upsampling = nearest,
       .probabilities = true},
      {.depth = 1, .filters = 2, .dimensions = 3, .normalization = instance, .upsampling = linear}};
  for (const UNetOptions& options : variants) {
    Model model = unet(options);
    const BoundModel bound = model.bind(model.input_shapes(2, Shape(options.dimensions, 4)), {true, true});
    EXPECT_EQ(count_ops(bound, "Transpose"), 0);
    EXPECT_EQ(count_ops(bound, "Dropout"), options.dropout > 0 ? 3 : 0);
    EXPECT_EQ(bound.outputs[0].head != Head::none, options.probabilities);
    Shape shape(2 + options.dimensions, 4);
    shape[1] = options.channels;
    const Tensor y = predict(std::move(model), random_tensor(shape, 1));
    EXPECT_EQ(y.shape()[1], options.classes);
    EXPECT_NE(y.at(0), y.at(1));
  }
}

TEST(UNet, RefusesOptionsThatMakeNoSense) {
  const ScratchFolder folder;
  expect_error([&] { write_unet(folder / "a.onnx", {.depth = 40}); }, {"depth", "40"});
  expect_error([&] { write_unet(folder / "a.onnx", {.depth = 8, .filters = 4096}); }, {"parameters"});
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST(Summary, CountsParametersAndArithmetic) {
  const Model model =
      load({R"((float[N,2,8,8] x) => (float[] y) { [first] c = Conv<dilations=[2,1]>(x, w, b) y = Sigmoid(c) })",
            {{"w", random_tensor({4, 2, 3, 3}, 1)}, {"b", random_tensor({4}, 2)}}},
           {.freeze = {"b"}});
  const Summary summary = summarize(model, 2);
  EXPECT_EQ(summary.layers[0].name, "first");
  EXPECT_EQ(summary.layers[0].output, (Shape{2, 4, 4, 6}));
  EXPECT_EQ(summary.layers[0].parameters, 76);
  EXPECT_EQ(summary.layers[0].flops, 2 * 18 * 2 * 4 * 4 * 6);
  EXPECT_EQ(summary.trainable_parameters, 72);
  EXPECT_EQ(summary.receptive_field, (Shape{5, 3}));
  for (const char* words : {"NCHW", "76, of which 72 train", "frozen", "any from 5", "sigmoid"}) {
    EXPECT_NE(to_string(summary).find(words), std::string::npos) << words;
  }
}

}  // namespace
}  // namespace ortrain::testing
