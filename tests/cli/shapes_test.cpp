// Models whose sizes, inputs and outputs are not the plain ones.
#include <cmath>

#include "data/output/writer.h"
#include "tests/cli/workbench.h"

namespace ortrain::testing {
namespace {

constexpr const char* kPlain = " --algorithm direct";

class Shapes : public Workbench {
 protected:
  static Tensor write_picture(const std::string& file, const Shape& extent, uint64_t seed) {
    Tensor pixels = random_tensor(data::with_channels(extent, 1), seed, 0, 1);
    std::filesystem::create_directories(std::filesystem::absolute(file).parent_path());
    data::write_all(data::Raster(pixels),
                    *data::create_image(file, pixels.shape(), {.rendering = data::Rendering::values}));
    return pixels;
  }

  static double mean_square(const Tensor& tensor) {
    double sum = 0;
    for (const float value : tensor.floats()) sum += value * value;
    return sum / tensor.size();
  }

  static Tensor times(Tensor tensor, float factor) {
    for (float& value : tensor.floats()) value *= factor;
    return tensor;
  }
};

// Doubles its input, and takes only even sizes.
constexpr const char* kEven =
    R"(g (float[N,1,H,W] x) => (float[N,1,H,W] y) <float[1,1,1,1] w = {2}, float[4] s = {1,1,2,2}, float z = {0}> {
  c = Conv(x, w)
  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
  u = Resize(p, , s)
  n = Mul(u, z)
  y = Add(c, n)
})";

TEST_F(Shapes, PaddingIsCroppedAndDoesNotCount) {
  write_model("m.onnx", kEven);
  const Tensor small = write_picture("x/a.tif", {5, 7}, 1);
  const Tensor large = write_picture("x/b.tif", {9, 6}, 2);
  run("infer m.onnx x --out y --write values --devices cpu:0,cpu:1 --strategy spatial");
  EXPECT_LT(relative_error(read_image("y/a.tif"), times(small, 2)), 1e-6);
  EXPECT_LT(relative_error(read_image("y/b.tif"), times(large, 2)), 1e-6);
  const double expected = (35 * mean_square(small) + 54 * mean_square(large)) / 89;
  EXPECT_NEAR(run("eval m.onnx --images x --targets x --loss mse")["loss"], expected, 1e-6);
  EXPECT_NEAR(run("train m.onnx --images x --targets x --loss mse --steps 1 --out run")["loss"], expected, 1e-6);
  expect_refusal("infer m.onnx x --out x", 1, {"replace the input"});
  expect_refusal("infer m.onnx x --out y.npy", 1, {"folder"});
  EXPECT_FALSE(std::filesystem::exists("y.npy"));
}

TEST_F(Shapes, ResizedImagesGiveResultsOfTheirOwnSize) {
  write_model("m.onnx", kEven);
  write_picture("a.tif", {11, 8}, 1);
  run("infer m.onnx a.tif --resize 5x5 --out y.png --overlay");
  EXPECT_EQ(read_image("y.png").shape(), (Shape{11, 8, 1}));
  EXPECT_EQ(read_image("y_overlay.png").shape(), (Shape{11, 8, 3}));
}

TEST_F(Shapes, AnUnpaddedModelLinesUpWithItsImage) {
  write_model("m.onnx",
              "g (float[N,1,H,W] x) => (float[N,1,h,w] y) <float[1,1,3,3] k = {0,0,0,0,1,0,0,0,0}> { y = Conv(x, k) }");
  const Tensor picture = write_picture("a.tif", {9, 12}, 1);
  run(std::string("infer m.onnx a.tif --out y.tif --write values") + kPlain);
  EXPECT_LT(relative_error(read_image("y.tif"), picture), 1e-6);
  EXPECT_LT(run(std::string("eval m.onnx --images a.tif --targets a.tif --loss mse") + kPlain)["loss"], 1e-12);
  write_npy("x.npy", random_tensor({2, 1, 9, 12}, 1));
  run("infer m.onnx x.npy --out y.npy");
  EXPECT_EQ(read_npy("y.npy").shape(), (Shape{2, 1, 7, 10}));
}

TEST_F(Shapes, ABakedInSizeSlidesAWindow) {
  write_model("m.onnx", R"(g (float[1,1,4,4] x) => (float[1,1,4,4] y)
      <float[1,1,1,1] w = {2}, float[1,1,4,4] b = {0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,1e-9}> { c = Conv(x, w)  y = Add(c, b) })");
  const Tensor picture = write_picture("a.tif", {11, 3}, 1);
  const Tensor wide = write_picture("b.tif", {9, 14}, 2);
  run("infer m.onnx a.tif b.tif --out y --write values");
  EXPECT_LT(relative_error(read_image("y/a.tif"), times(picture, 2)), 1e-6);
  EXPECT_LT(relative_error(read_image("y/b.tif"), times(wide, 2)), 1e-6);
  const auto scores = run("eval m.onnx --images b.tif --targets b.tif --loss mse");
  EXPECT_EQ(scores["samples"], 1);
  EXPECT_NEAR(scores["loss"], mean_square(wide), 1e-6);
  expect_refusal("train m.onnx --images b.tif --targets b.tif --loss mse --out run", 1, {"--crop 4x4"});
}

TEST_F(Shapes, FurtherInputsMoveWithTheFirst) {
  write_model("m.onnx",
              R"(g (float[N,1,H,W] x, float[N,1,H,W] guide, float gain) => (float[N,1,H,W] y) <float[1,1,1,1] w = {1}> {
    c = Conv(guide, w)  s = Mul(c, gain)  y = Sub(s, x) })");
  for (int i = 0; i < 3; ++i) write_picture("x/" + std::to_string(i) + ".tif", {8, 8}, i);
  write_npy("gain.npy", Tensor::filled({}, 2));
  const std::string inputs = " --input guide=x --input gain=gain.npy";
  const auto result =
      run("train m.onnx --images x --targets x --loss mse --lr 0 --crop 5x5 --augment flip,rot90 --batch 1"
          " --val-split 0.3 --epochs 2 --out run" +
          inputs);
  EXPECT_LT(result["training"]["loss"], 1e-12);
  EXPECT_LT(result["validation"]["loss"], 1e-12);
  run("infer m.onnx x --write values --out y" + inputs);
  EXPECT_LT(relative_error(read_image("y/2.tif"), read_image("x/2.tif")), 1e-6);
  expect_refusal("infer m.onnx x --out y", 1, {"--input 'guide=PATH'"});
}

TEST_F(Shapes, DeepSupervisionAddsTheOtherOutputsLosses) {
  write_model(
      "m.onnx",
      R"(g (float[N,1,H,W] x) => (float[N,1,H,W] y, float[N,1,h,w] half) <float[1,1,1,1] a = {1}, float[1,1,1,1] b = {3}> {
    y = Conv(x, a)  half = Conv<strides=[2,2]>(x, b) })");
  write_npy("x.npy", Tensor({1, 1, 2, 2}, {1, 2, 3, 4}));
  write_npy("y.npy", Tensor({1, 1, 2, 2}, {0, 2, 3, 4}));
  const std::string eval = "eval m.onnx --images x.npy --targets y.npy --loss mse";
  EXPECT_NEAR(run(eval)["loss"], 0.25, 1e-6);
  EXPECT_NEAR(run(eval + " --output-weights 2,0.5")["loss"], 2 * 0.25 + 0.5 * 9, 1e-6);
  run("infer m.onnx x.npy --output half --out half.npy");
  EXPECT_EQ(read_npy("half.npy"), Tensor({1, 1, 1, 1}, {3}));
}

TEST_F(Shapes, AFinalSigmoidIsNotAppliedTwice) {
  write_model("m.onnx",
              "g (float[N,2] x) => (float[N,1] y) <float[2,1] w = {1, 0}> { z = MatMul(x, w)  y = Sigmoid(z) }");
  write_npy("x.npy", Tensor({2, 2}, {-200, 0, 0, 0}));
  write_npy("y.npy", Tensor({2, 1}, {1, 0}));
  EXPECT_NEAR(run("eval m.onnx --images x.npy --targets y.npy")["loss"], (200 + std::log(2)) / 2, 1e-4);
  run("infer m.onnx x.npy --write probabilities --out p.npy");
  EXPECT_NEAR(read_npy("p.npy").at(1), 0.5, 1e-6);
}

TEST_F(Shapes, OptimizeFindsTheInputThatGivesTheTarget) {
  write_model("m.onnx", kEven);
  write_picture("start.tif", {5, 7}, 1);
  const Tensor target = write_picture("target.tif", {5, 7}, 2);
  const std::string call = "optimize m.onnx start.tif --targets target.tif --loss mse --out found.tif";
  EXPECT_LT(run(call + " --optimizer lbfgs --steps 50")["steps"], 50);
  EXPECT_LT(relative_error(read_image("found.tif"), times(target, 0.5)), 1e-4);
  run(call + " --steps 300 --lr 0.05 --schedule cosine");
  EXPECT_LT(relative_error(read_image("found.tif"), times(target, 0.5)), 1e-3);
  expect_refusal("optimize m.onnx start.tif --out found.tif", 1, {"not a scalar", "--targets"});
}

}  // namespace
}  // namespace ortrain::testing
