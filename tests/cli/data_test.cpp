// The options for data and results, from the command line to the files.
#include "data/cases/image_set.h"
#include "data/output/writer.h"
#include "tests/cli/workbench.h"

namespace ortrain::testing {
namespace {

namespace fs = std::filesystem;

class DataOptions : public Workbench {
 protected:
  DataOptions() {
    write_model("same.onnx", "g (float[N,1,H,W] x) => (float[N,1,H,W] y) <float[1,1,1,1] w = {1}> { y = Conv(x, w) }");
  }

  static Tensor write(const fs::path& file, const Tensor& pixels) {
    fs::create_directories(file.parent_path());
    data::write_all(data::Raster(pixels),
                    *data::create_image(file, pixels.shape(), {.rendering = data::Rendering::values}));
    return pixels;
  }

  static Tensor read_volume(const fs::path& file) {
    return data::open_images(file, {.rank = 5}).at(0).open().stored.read();
  }
};

TEST_F(DataOptions, AFolderGivesResultsOfItsOwnKindsAndNesting) {
  const Tensor stack = write("x/one/a.ome.zarr", random_tensor({3, 4, 5, 1}, 1, 0, 1));
  const Tensor other = write("x/two/a.nii", random_tensor({6, 4, 5, 1}, 2, 0, 1));
  for (int time = 0; time < 2; ++time) run("infer same.onnx x --write values --out y");
  EXPECT_EQ(read_volume("y/one/a.ome.zarr"), stack);
  EXPECT_EQ(read_volume("y/two/a.nii"), other);
  run("infer same.onnx x --write values --format png --out z");
  EXPECT_TRUE(fs::exists("z/two/a_005.png"));
  expect_refusal("infer same.onnx y/one/a.ome.zarr --write values --out y/one/a.ome.zarr", 1, {"replace the input"});
}

TEST_F(DataOptions, AModelRemembersItsBandsAxesAndNormalisation) {
  write("x/a.tif", Tensor({1, 2, 2}, {9, 10, 9, 30}));
  write("m/a.tif", Tensor({1, 2, 1}, {0, 1}));
  run("train same.onnx --images x --masks m --bands 2 --axes xyz --normalize zscore --lr 0 --steps 1 --out run");
  run("infer run/last.onnx x/a.tif --write values --out y.tif");
  EXPECT_EQ(read_image("y.tif"), Tensor({1, 2, 1}, {-1, 1}));
}

TEST_F(DataOptions, AFoldIsRecordedWithItsRun) {
  for (const char* name : {"x/a.tif", "x/b.tif"}) write(name, random_tensor({3, 4, 4, 1}, 1));
  std::string held_out;
  for (const std::string fold : {"0", "1"}) {
    const auto result =
        run("train same.onnx --images x --targets x --loss mse --epochs 1 --folds 2 --fold " + fold + " --out " + fold);
    EXPECT_EQ(result["validation"]["samples"], 3);
    const std::string options = bytes_of(fold + "/options.toml");
    held_out += options.substr(options.find(".tif", options.find("held-out")) - 1, 1);
  }
  EXPECT_TRUE(held_out == "ab" || held_out == "ba") << held_out;
}

TEST_F(DataOptions, AFurtherInputAtHalfTheResolutionIsCroppedWithTheImage) {
  write_model("m.onnx", R"(g (float[1,1,8,8] x, float[1,1,4,4] coarse) => (float[1,1,8,8] y)
    <float[1,1,2,2] w = {1, 1, 1, 1}> { up = ConvTranspose<strides=[2,2]>(coarse, w)  y = Add(up, x) })");
  const Tensor coarse = write("c/a.tif", Tensor::filled({8, 8, 1}, 0.25));
  const Tensor image = write("x/a.tif", random_tensor({16, 16, 1}, 1));
  Tensor sum = image;
  for (float& value : sum.floats()) value += coarse.floats()[0];
  write("t/a.tif", sum);
  const auto result =
      run("train m.onnx --images x --targets t --input coarse=c --loss mse --lr 0 --crop 8x8 --augment flip --batch 1 "
          "--epochs 4 --out run");
  EXPECT_LT(result["training"]["loss"], 1e-12);
}

}  // namespace
}  // namespace ortrain::testing
