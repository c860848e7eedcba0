// What experts ask for: their own loss, weights, rates and averages; mirroring, ensembles and windows; scores by case.
#include <cmath>

#include "data/output/writer.h"
#include "runtime/atomic_file.h"
#include "runtime/words.h"
#include "tests/cli/workbench.h"

namespace ortrain::testing {
namespace {

namespace fs = std::filesystem;

class Expert : public Workbench {
 protected:
  Expert() {
    write_model("line.onnx", R"(g (float[N,1,H,W] x) => (float[N,1,H,W] y) <float[1,1,1,1] w = {2}, float[1] b = {1}> {
      y = Conv(x, w, b) })");
    write_npy("x.npy", Tensor({2, 1, 1, 2}, {1, 2, 3, 4}));
    write_npy("y.npy", Tensor({2, 1, 1, 2}, {0, 1, 1, 0}));
  }

  // Of a model like line.onnx.
  static std::array<double, 2> weight_and_bias(const std::string& model) {
    write_npy("probe.npy", Tensor({1, 1, 1, 2}, {0, 1}));
    run("infer " + model + " probe.npy --any-range --out seen.npy");
    const Tensor seen = read_npy("seen.npy");
    return {seen.at(1) - seen.at(0), seen.at(0)};
  }

  static void write_picture(const std::string& file, const Tensor& pixels) {
    fs::create_directories(fs::absolute(file).parent_path());
    data::write_all(data::Raster(pixels),
                    *data::create_image(file, pixels.shape(), {.rendering = data::Rendering::values}));
  }

  const std::string data = " --images x.npy --targets y.npy";
  const std::string descend = "train line.onnx --loss mse --optimizer sgd --lr 0.01" + data;
};

// The misses are 3, 4, 6 and 9, so the gradients are 32.5 for the weight and 11 for the bias.
TEST_F(Expert, RatesByNameNesterovAndSparedBiases) {
  run(descend + " --steps 1 --momentum 0.5 --nesterov --lr-scale w=0.1 --weight-decay 2 --no-bias-decay --out run");
  const auto [weight, bias] = weight_and_bias("run/last.onnx");
  EXPECT_NEAR(weight, 2 - 0.001 * 1.5 * (32.5 + 2 * 2), 1e-5);
  EXPECT_NEAR(bias, 1 - 0.01 * 1.5 * 11, 1e-5);
  expect_refusal(descend + " --lr-scale nothing*=2 --out other", 1, {"nothing*"});
}

TEST_F(Expert, TheAverageIsSavedAndSurvivesResuming) {
  std::vector<double> weights;
  for (const std::string steps : {"1", "2", "3"}) {
    run(descend + " --steps " + steps + " --out plain" + steps);
    weights.push_back(weight_and_bias("plain" + steps + "/last.onnx")[0]);
  }
  run(descend + " --ema 0.75 --steps 2 --out run");
  run("train --out run --resume --steps 3");
  EXPECT_NEAR(weight_and_bias("run/last.onnx")[0], 0.75 * (0.75 * weights[0] + 0.25 * weights[1]) + 0.25 * weights[2],
              1e-5);
}

TEST_F(Expert, AnOwnLossIsWeightedSplitAndRemembered) {
  write_model("loss.onnx", R"(g (float[N,1,H,W] output, float[N,1,H,W] target, float[N,1,H,W] weight) => (float loss) {
    miss = Sub(output, target)  square = Mul(miss, miss)  weighted = Mul(square, weight)
    loss = ReduceMean<keepdims=0>(weighted) })");
  write_npy("w.npy", Tensor({2, 1, 1, 2}, {1, 0, 2, 0.5}));
  const double expected = (9 + 2 * 36 + 0.5 * 81) / 4;
  const std::string step =
      "train line.onnx --task values --weight-maps w.npy --optimizer sgd --lr 0.01 --steps 1" + data;
  EXPECT_NEAR(run(step + " --loss mse --out plain")["loss"], expected, 1e-4);
  EXPECT_NEAR(run(step + " --loss loss.onnx --devices cpu:0,cpu:1 --strategy data --out own")["loss"], expected, 1e-4);
  EXPECT_NEAR(weight_and_bias("own/last.onnx")[0], weight_and_bias("plain/last.onnx")[0], 1e-5);
  fs::remove("loss.onnx");
  EXPECT_NEAR(run("eval own/last.onnx" + data)["loss"], run("eval plain/last.onnx" + data)["loss"], 1e-4);
  expect_refusal("eval line.onnx --loss line.onnx" + data, 1, {"'output'", "'target'"});
}

TEST_F(Expert, ALossIsTheSetsWhateverTheBatch) {
  write_npy("x.npy", random_tensor({5, 1, 4, 4}, 1));
  Tensor labels = random_tensor({5, 1, 4, 4}, 2, 0, 2.99);
  for (float& label : labels.floats()) label = std::floor(label);
  std::fill_n(labels.floats().begin(), 20, 9);
  write_npy("y.npy", labels);
  write_model("three.onnx",
              "g (float[N,1,H,W] x) => (float[N,3,H,W] y) <float[3,1,1,1] w = {1, -2, 3}> { y = Conv(x, w) }");
  const std::string common = " three.onnx --ignore-label 9 --class-weights 1,2,5" + data;
  const std::string eval = "eval" + common + " --loss ce+dice --batch ";
  EXPECT_NEAR(run(eval + "2")["loss"], run(eval + "5")["loss"], 1e-5);
  const std::string train = "train" + common + " --loss ce --optimizer sgd --lr 1 --steps 2";
  EXPECT_NEAR(run(train + " --batch 2 --accumulate 3 --out parts")["loss"], run(train + " --batch 5 --out one")["loss"],
              1e-5);
}

// The first image's miss is 3, and those of the second are 4, 6 and 9.
TEST_F(Expert, AccumulatedBatchesWeighByPixelsOrBySamples) {
  for (const char* folder : {"x", "y"}) fs::create_directory(folder);
  write_npy("x/a.npy", Tensor({1, 1, 1, 1}, {1}));
  write_npy("y/a.npy", Tensor({1, 1, 1, 1}, {0}));
  write_npy("x/b.npy", Tensor({1, 1, 1, 3}, {2, 3, 4}));
  write_npy("y/b.npy", Tensor({1, 1, 1, 3}, {1, 1, 0}));
  const std::string step =
      "train line.onnx --images x --targets y --loss mse --optimizer sgd --lr 0.01 --steps 1 --batch 1 --accumulate 2";
  run(step + " --out pixels");
  run(step + " --accumulate-by-size --out samples");
  EXPECT_NEAR(weight_and_bias("pixels/last.onnx")[1], 1 - 0.02 * 22 / 4, 1e-5);
  EXPECT_NEAR(weight_and_bias("samples/last.onnx")[1], 1 - 0.01 * (3 + 19. / 3), 1e-5);
}

TEST_F(Expert, TheReportShowsWhatIsConfusedAndWhere) {
  // It takes 1 for class 0, and all above for class 2.
  write_model("three.onnx", R"(g (float[N,1,H,W] x) => (float[N,3,H,W] y)
      <float[3,1,1,1] w = {0, 0, 1}, float[3] b = {1.5, -9, 0}> { y = Conv(x, w, b) })");
  write_npy("y.npy", Tensor({2, 1, 1, 2}, {1, 1, 1, 2}));
  run("train three.onnx --val-images x.npy --val-masks y.npy --lr 0 --steps 1 --out run" + data);
  const std::string page = bytes_of("run/report.html");
  EXPECT_LT(page.find("33.3%"), page.find("66.7%"));
  EXPECT_NE(page.find(R"(title="2 pixels">66.7%)"), std::string::npos);
  EXPECT_NE(page.find("(page 1)<td>0.000"), std::string::npos);
  EXPECT_NE(page.find("(page 2)<td>0.333"), std::string::npos);
}

TEST_F(Expert, MirroringsAndFurtherModelsAreAveraged) {
  write_model("shift.onnx", R"(g (float[N,1,H,W] x) => (float[N,1,H,W] y) <float[1,1,1,3] k = {4, 0, 0}> {
    y = Conv<pads=[0,1,0,1]>(x, k) })");
  write_npy("x.npy", Tensor({1, 1, 1, 3}, {1, 2, 3}));
  run("infer shift.onnx x.npy --tta flip --ensemble line.onnx --out mean.npy");
  EXPECT_LT(relative_error(read_npy("mean.npy"), Tensor({1, 1, 1, 3}, {3.5, 6.5, 5.5})), 1e-6);
  EXPECT_LT(run("eval shift.onnx --images x.npy --targets mean.npy --loss mse --tta flip --ensemble line.onnx")["loss"],
            1e-10);
}

TEST_F(Expert, StatisticsLearntOnCropsAreTakenOnWindows) {
  write_model("norm.onnx", R"(g (float[N,1,H,W] x) => (float[N,1,H,W] y) <float[1] s = {1}, float[1] b = {0}> {
    y = InstanceNormalization<epsilon=1e-9>(x, s, b) })");
  write_picture("a.tif", Tensor({2, 4, 1}, {0, 1, 5, 9, 0, 1, 5, 9}));
  write_picture("signs.tif", Tensor({2, 4, 1}, {-1, 1, -1, 1, -1, 1, -1, 1}));
  const std::string pair = " --images a.tif --targets signs.tif";
  run("train norm.onnx --loss mse --crop 2x2 --lr 0 --steps 1 --out run" + pair);
  run("infer run/last.onnx a.tif --overlap 0 --out y.tif");
  EXPECT_LT(relative_error(read_image("y.tif"), read_image("signs.tif")), 1e-5);
  EXPECT_LT(run("eval run/last.onnx --overlap 0" + pair)["loss"], 1e-8);
  EXPECT_GT(run("eval run/last.onnx --window whole" + pair)["loss"], 0.1);
}

TEST_F(Expert, ScoresAfterResizingAreThoseOfTheWrittenMasks) {
  run("new cells --out cells --count 2 --side 40");
  fs::copy("cells/masks", "plain");
  write_model("step.onnx", R"(g (float[N,1,H,W] x) => (float[N,1,H,W] y) <float[1,1,1,1] w = {80}, float[1] b = {-37}> {
    y = Conv(x, w, b) })");
  for (const std::string how : {" --resize 12x12", " --resize 12x12 --window 8x8"}) {
    run("infer step.onnx plain --out written" + how);
    const double written = run("eval step.onnx --images written --masks cells/masks")["iou"];
    EXPECT_LT(written, 0.99);
    EXPECT_NEAR(run("eval step.onnx --images plain --masks cells/masks --per-case cases.csv" + how)["iou"], written,
                1e-9);
    EXPECT_TRUE(bytes_of("cases.csv").starts_with("case,dice,iou,precision,recall,hd95\ncells_000,0."));
  }
}

TEST_F(Expert, WhatWouldSilentlyGoWrongIsRefused) {
  write_model("wide.onnx", R"(g (float[N,1,H,W] x) => (float[N,2,H,W] y) <float[2,1,1,1] w = {1, -1}> {
    z = Conv(x, w)  y = Softmax<axis=-1>(z) })");
  expect_refusal("train wide.onnx --out wide" + data, 1, {"Softmax", "axis=1"});
  run(descend + " --steps 1 --out run");
  write_npy("large.npy", Tensor({1, 1, 1, 2}, {255, 510}));
  expect_refusal("infer run/last.onnx large.npy --out z.npy", 1, {"range 1 to 4", "--any-range"});
  write_npy("huge.npy", Tensor::filled({2, 1, 1, 2}, 3e38));
  expect_refusal("infer line.onnx huge.npy --out z.npy", 1, {"not finite"});
  expect_refusal("eval line.onnx --images huge.npy --targets y.npy", 1, {"not finite"});
  EXPECT_FALSE(fs::exists("z.npy"));
  write_npy("void.npy", Tensor::filled({2, 1, 1, 2}, 9));
  expect_refusal("train line.onnx --ignore-label 9 --val-images x.npy --val-masks void.npy --out v" + data, 1,
                 {"nothing to score"});
}

TEST_F(Expert, BatchNormOverOneValueUsesItsStoredStatistics) {
  write_model("pooled.onnx", R"(g (float[N,1,H,W] x) => (float[N,1,H,W] y)
      <float[1] s = {2}, float[1] b = {0}, float[1] m = {0.5}, float[1] v = {1}> {
    p = GlobalAveragePool(x)  n = BatchNormalization(p, s, b, m, v)  y = Add(x, n) })");
  const std::string common = " pooled.onnx --loss mse --batch 1" + data;
  EXPECT_NEAR(run("train" + common + " --lr 0 --epochs 1 --out run")["training"]["loss"], run("eval" + common)["loss"],
              1e-4);
}

TEST_F(Expert, ANewRecipeTrainsAsItIs) {
  run("new cells --out cells --count 6 --side 32");
  run("new recipe --images cells/images --masks cells/masks --minutes 0.005 --devices cpu:0 --out recipe");
  EXPECT_NE(bytes_of("recipe/options.toml").find("# A 2-D U-Net"), std::string::npos);
  EXPECT_GT(run("train --config recipe/options.toml --steps 60 --out run")["training"]["iou"], 0.6);
  expect_refusal("new recipe --images cells/images --masks cells/masks --out recipe", 1, {"--overwrite"});
  expect_refusal("new recipe --dataset cells --out other", 1, {"dataset.json"});
}

}  // namespace
}  // namespace ortrain::testing
