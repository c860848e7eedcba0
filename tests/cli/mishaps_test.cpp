// A run remembers everything, and no accident loses a result or harms a file.
#include <fstream>
#include <sstream>
#include <thread>

#include "cli/command_line.h"
#include "runtime/atomic_file.h"
#include "tests/cli/workbench.h"

namespace ortrain::testing {
namespace {

namespace fs = std::filesystem;

class Mishaps : public Workbench {
 protected:
  Mishaps() {
    run("new cells --out cells --count 4 --side 32");
    run("new unet --out unet.onnx --filters 2 --depth 1 --dropout 0.1");
  }

  const std::string data = " --images cells/images --masks cells/masks";
  const std::string train = "train unet.onnx" + data;
  const std::string validated = train + " --val-images cells/images --val-masks cells/masks";
};

TEST_F(Mishaps, ResumingNeedsNothingAndTellsWhatDiffers) {
  const std::string recipe =
      train + " --freeze down0* --no-dropout --crop 8x8 --augment flip --lr 0.02 --batch 3 --seed 5";
  run(recipe + " --steps 6 --out whole");
  run(recipe + " --steps 2 --out run");
  EXPECT_NE(attempt("train --out run --resume --steps 4").err.find("--steps was 2 and is now 4"), std::string::npos);
  run("train --config run/options.toml --resume --steps 6");
  EXPECT_TRUE(bytes_of("whole/last.onnx") == bytes_of("run/last.onnx"));
}

TEST_F(Mishaps, AModelRemembersItsPreparationAndItsLoss) {
  const std::string recipe = " --resize 8x8 --loss focal --focal-gamma 1 --class-weights 1,5";
  run(train + recipe + " --steps 1 --out run");
  EXPECT_EQ(run("eval run/last.onnx" + data), run("eval run/last.onnx" + data + recipe));
  EXPECT_NE(run("eval run/last.onnx" + data), run("eval run/last.onnx --resize none" + data));
  run("train run/last.onnx --steps 1 --out more" + data);
  EXPECT_EQ(run("inspect more/last.onnx")["card"], run("inspect run/last.onnx")["card"]);
}

TEST_F(Mishaps, ABestModelFromBeyondTheCheckpointIsKept) {
  run(validated + " --lr 0.03 --epochs 30 --out long");
  run(validated + " --lr 0.03 --epochs 1 --out run");
  fs::copy("long/best.onnx", "run/best.onnx", fs::copy_options::overwrite_existing);
  run("train --out run --resume --epochs 3");
  EXPECT_TRUE(bytes_of("run/best.onnx") == bytes_of("long/best.onnx"));
  run("train --out run --resume --epochs 60");
  EXPECT_FALSE(bytes_of("run/best.onnx") == bytes_of("long/best.onnx"));
}

TEST_F(Mishaps, AVanishedFileLosesNoStep) {
  for (const std::string folder : {"cells/images", "held"}) {
    fs::copy("cells/images", "held", fs::copy_options::overwrite_existing | fs::copy_options::recursive);
    const std::string recipe = train + " --val-images held --val-masks cells/masks --cache 0 --schedule plateau";
    std::jthread thief([&](const std::stop_token& stop) {
      while (!fs::exists("run/best.onnx") && !stop.stop_requested())
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      fs::rename(folder + "/cells_001.png", "stolen.png");
    });
    expect_refusal(recipe + " --steps 1000000 --out run", 1, {"cells_001.png", "saved after step"});
    thief = {};
    fs::rename("stolen.png", folder + "/cells_001.png");
    const int64_t done = run("train --out run --resume --steps 1")["steps"];
    const std::string steps = " --steps " + std::to_string(done + 2);
    EXPECT_EQ(run("train --out run --resume" + steps)["best"],
              run(recipe + steps + " --out whole --overwrite")["best"]);
    EXPECT_TRUE(bytes_of("whole/last.onnx") == bytes_of("run/last.onnx"));
    fs::remove_all("run");
  }
}

TEST_F(Mishaps, InferReplacesOnlyWhatItWrote) {
  const std::string truth = bytes_of("cells/masks/cells_000.png");
  expect_refusal("infer unet.onnx cells/images --out cells/masks", 1, {"--overwrite"});
  EXPECT_EQ(bytes_of("cells/masks/cells_000.png"), truth);
  for (int again = 0; again < 2; ++again) run("infer unet.onnx cells/images --overlay --out predicted");
  write_file("predicted/cells_002.png", truth);
  expect_refusal("infer unet.onnx cells/images --out predicted", 1, {"cells_002.png"});
  run("infer unet.onnx cells/images --out predicted --overwrite");
}

TEST_F(Mishaps, OutputsAreCheckedFirstAndLongNamesWork) {
  fs::create_directory("taken.png");
  expect_refusal(
      "optimize unet.onnx cells/images/cells_000.png --targets cells/masks/cells_000.png --steps 100000000 --out "
      "taken.png",
      1, {"taken.png"});
  expect_refusal(train + " --out unet.onnx/run", 1, {"is a file"});
  const std::string name(251, 'n');
  fs::copy("cells/images/cells_000.png", name + ".png");
  run("infer unet.onnx " + name + ".png --out predicted");
  expect_refusal("infer unet.onnx " + name + ".png --overlay --out other", 1, {"255 bytes"});
  EXPECT_FALSE(fs::exists("other"));
}

TEST_F(Mishaps, AnAnswerThatIsLostIsAnError) {
  std::ofstream full("/dev/full");
  std::ostringstream err;
  EXPECT_EQ(run_command_line({"inspect", "unet.onnx"}, {full, err}), 1);
  EXPECT_EQ(run_command_line({"new", "unet", "--filters", "1", "--out", "new.onnx"}, {full, err}), 0);
}

TEST_F(Mishaps, LinesLeaveWholeSoThatALauncherCannotMixThemIntoTheJson) {
  struct Writes : std::stringbuf {
    int sync() override {
      EXPECT_TRUE(str().ends_with('\n')) << str();
      return 0;
    }
  } writes;
  std::ostream err(&writes);
  err << std::unitbuf;
  std::ostringstream out;
  EXPECT_EQ(run_command_line({"inspect", "absent.onnx"}, {out, err}), 1);
  EXPECT_FALSE(writes.str().empty());
}

TEST_F(Mishaps, ADryRunWritesNothing) {
  for (const std::string& call : {validated + " --out new", std::string("infer unet.onnx cells/images --out new")})
    EXPECT_GT(run(call + " --dry-run")["host_bytes"], 0);
  EXPECT_FALSE(fs::exists("new"));
  expect_refusal(train + " --dry-run --memory 1KiB --out new", 1, {"least budget"});
}

}  // namespace
}  // namespace ortrain::testing
