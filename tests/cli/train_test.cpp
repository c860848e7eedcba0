#include <csignal>
#include <thread>

#include "runtime/atomic_file.h"
#include "tests/cli/workbench.h"

namespace ortrain::testing {
namespace {

namespace fs = std::filesystem;

class Train : public Workbench {
 protected:
  Train() {
    run("new cells --out cells --count 7 --side 34");
    run("new unet --out unet.onnx --filters 4 --depth 2 --dropout 0.1");
  }

  const std::string data = " --images cells/images --masks cells/masks";
  const std::string train = "train unet.onnx" + data;
};

TEST_F(Train, LearnsAndItsBestModelScoresAsReported) {
  const auto result = run(train +
                          " --val-images cells/images --val-masks cells/masks --epochs 40 --val-every 10 --lr 0.01"
                          " --loss bce+dice --mean 0.4 --std 0.2 --devices cpu:0,cpu:1 --strategy data --out run");
  EXPECT_EQ(result["steps"], 80);
  EXPECT_EQ(result["devices"].size(), 2);
  const auto scores = run("eval run/best.onnx --loss bce+dice" + data);
  EXPECT_EQ(scores["samples"], 7);
  EXPECT_GT(scores["iou"], 0.7);
  EXPECT_NEAR(scores["loss"], result["best"]["validation"]["loss"], 1e-4);

  run("infer run/best.onnx cells/images --out predicted");
  EXPECT_EQ(run("eval run/best.onnx --images cells/images --masks predicted")["iou"], 1);
}

// The figures are those of the release that stored the run: of its model, and of six unbroken steps.
TEST_F(Train, ARunOfVersion1OpensAndGoesOn) {
  fs::copy(ORTRAIN_STORED_RUNS "/version1", ".", fs::copy_options::recursive | fs::copy_options::overwrite_existing);
  fs::remove_all("cells");
  run("new cells --out cells --count 4 --side 32");
  EXPECT_NEAR(run("eval run/last.onnx" + data)["loss"], 1.380156, 1e-4);
  const auto resumed = run("train --config run/options.toml --steps 6 --out run --resume");
  EXPECT_NEAR(resumed["loss"], 1.469086, 1e-3);
  EXPECT_NEAR(resumed["best"]["validation"]["loss"], 1.410547, 1e-4);
}

// Each was stored after 3 steps, and the release that did so went on to after_7_steps.onnx.
TEST_F(Train, RunsOfVersion1GoOnReadingTheirFilesAsTheyDid) {
  const std::pair<std::string, int64_t> runs[] = {
      // An OME-TIFF of depth and time. Class 0 is listed and ignored, batches accumulate, and noise has no amount.
      {"stack", 1},
      // GeoTIFFs that declare no-data, of which the mask's is a class, for a model that scales its pixels down.
      {"no_data", 3}};
  for (const auto& [name, channels] : runs) {
    fs::remove_all("run");
    fs::copy(ORTRAIN_STORED_RUNS "/version1_" + name, ".",
             fs::copy_options::recursive | fs::copy_options::overwrite_existing);
    // That release needed all the options again, and a script will go on giving them.
    fs::copy("run/options.toml", "typed.toml", fs::copy_options::overwrite_existing);
    run("train --config typed.toml --steps 4 --out run --resume");
    run("train --steps 5 --out run --resume");
    run("train --config typed.toml --steps 7 --out run --resume");
    write_npy("probe.npy", random_tensor({1, channels, 8, 8}, 1, 0, 50));
    run("infer run/last.onnx probe.npy --any-range --out ours.npy");
    run("infer after_7_steps.onnx probe.npy --out theirs.npy");
    EXPECT_LT(relative_error(read_npy("ours.npy"), read_npy("theirs.npy")), 1e-5) << name;
  }
}

// It was stored in another folder, so its paths are typed again.
TEST_F(Train, ARunOfVersion2OpensAndGoesOn) {
  fs::copy(ORTRAIN_STORED_RUNS "/version2", ".", fs::copy_options::recursive | fs::copy_options::overwrite_existing);
  fs::remove_all("cells");
  run("new cells --out cells --count 4 --side 32");
  EXPECT_NEAR(run("eval run/last.onnx" + data)["loss"], 1.349366, 1e-4);
  const auto resumed = run("train unet.onnx --steps 6 --out run --resume" + data);
  EXPECT_NEAR(resumed["loss"], 1.756343, 1e-3);
  EXPECT_NEAR(resumed["best"]["validation"]["loss"], 1.436018, 1e-4);
}

TEST_F(Train, EveryStageOfCompilationCanBeDrawn) {
  const auto shows = [](const std::string& stage, const char* words) {
    return attempt("inspect unet.onnx --devices cpu:0,cpu:1 --strategy spatial --dot " + stage).out.find(words) !=
           std::string::npos;
  };
  EXPECT_TRUE(shows("imported", "Concat") && !shows("imported", "Update"));
  EXPECT_TRUE(shows("training", "Concat") && shows("training", "Update"));
  EXPECT_TRUE(shows("fused", "Moments") && shows("fused", "Update"));
  EXPECT_TRUE(shows("final", "Update") && !shows("final", "Moments"));
  EXPECT_TRUE(shows("program", "cpu:1 collective"));
  expect_refusal("inspect unet.onnx --dot last", 1, {"'last'", "fused"});
}

TEST_F(Train, ResumingGivesTheBitsOfAnUnbrokenRun) {
  const std::string recipe = train +
                             " --batch 2 --accumulate 2 --crop 16x16 --augment flip,rotate,noise --val-split 0.2"
                             " --schedule plateau --lr-patience 0 --lr 0.05 --clip-norm 1";
  const auto whole = run(recipe + " --steps 13 --out whole");
  run(recipe + " --steps 3 --out broken --resume");
  run(recipe + " --steps 8 --out broken --resume");
  const auto broken = run(recipe + " --steps 13 --out broken --resume");
  EXPECT_TRUE(bytes_of("whole/last.onnx") == bytes_of("broken/last.onnx"));
  EXPECT_EQ(whole["training"], broken["training"]);
  EXPECT_EQ(run(recipe + " --steps 13 --out broken --resume")["loss"], whole["loss"]);
  expect_refusal(recipe + " --steps 20 --out broken --resume --seed 1", 1, {"--seed was 0"});
}

TEST_F(Train, GoesOnWithOtherDevices) {
  const std::string recipe = train + " --optimizer sgd --momentum 0.9 --algorithm direct";
  const double whole = run(recipe + " --steps 4 --out whole")["loss"];
  run(recipe + " --steps 2 --out moved --devices cpu:0,cpu:1 --strategy data");
  EXPECT_NEAR(run(recipe + " --steps 4 --out moved --resume --devices cpu:0,cpu:1,cpu:2 --strategy spatial")["loss"],
              whole, 1e-4);
}

TEST_F(Train, AccumulatedBatchesEqualOneLargeOne) {
  const std::string recipe = train + " --optimizer sgd --lr 0.1 --freeze-bn --no-dropout --steps 3";
  EXPECT_NEAR(run(recipe + " --batch 3 --accumulate 3 --out parts")["loss"],
              run(recipe + " --batch 7 --out one")["loss"], 1e-4);
}

TEST_F(Train, ItsOptionFileRepeatsTheRun) {
  run(train + " --steps 3 --augment flip --seed 5 --freeze-bn --out first");
  run("train --config first/options.toml --out second");
  EXPECT_TRUE(bytes_of("first/last.onnx") == bytes_of("second/last.onnx"));
  EXPECT_EQ(run("train --config first/options.toml --epochs 1 --out third")["steps"], 2);
}

TEST_F(Train, StopsEarlyWhenValidationStalls) {
  const auto result = run(train + " --val-split 0.3 --lr 0 --freeze-bn --patience 2 --out run");
  EXPECT_EQ(result["stopped_early"], true);
  EXPECT_EQ(result["epochs"], 3);
  EXPECT_EQ(result["best"]["epoch"], 1);
}

TEST_F(Train, NeverHarmsAnEarlierResult) {
  run(train + " --steps 1 --out run");
  const std::string first = bytes_of("run/last.onnx");
  expect_refusal(train + " --out run", 1, {"--resume", "--overwrite"});
  expect_refusal(train + " --out run --overwrite --optimizer sgd --lr 1e30 --freeze-bn", 1, {"diverged"});
  EXPECT_TRUE(bytes_of("run/last.onnx") == first);
}

TEST_F(Train, OverwritingReplacesTheWholeRunOrNothing) {
  const auto files = [] {
    std::map<std::string, std::string> contents;
    for (const auto& entry : fs::recursive_directory_iterator("run"))
      contents[entry.path()] = entry.is_directory() ? "" : bytes_of(entry.path());
    return contents;
  };
  run(train + " --steps 2 --val-split 0.3 --checkpoint-every 1 --out run");
  const auto before = files();
  // Its first epoch gives a best model, and then it diverges.
  expect_refusal(train +
                     " --val-split 0.3 --batch 5 --optimizer sgd --lr 1e-3 --weight-decay 1e4 --freeze-bn --out run "
                     "--overwrite --json",
                 1, {"(best)", "diverged", "holds what it held"});
  expect_refusal("train run/best.onnx --out run --overwrite" + data, 1, {"would replace the input"});
  EXPECT_TRUE(files() == before);

  run(train + " --steps 1 --seed 7 --out run --overwrite");
  EXPECT_FALSE(fs::exists("run/best.onnx") || fs::exists("run/checkpoint.previous.bin"));
  EXPECT_NE(bytes_of("run/options.toml").find("seed = 7"), std::string::npos);
  EXPECT_EQ(run(train + " --steps 2 --seed 7 --out run --resume")["steps"], 2);
}

TEST_F(Train, LeavesOtherPeoplesFilesAlone) {
  expect_refusal(train + " --out run --optimizer sgd --lr 1e30 --freeze-bn", 1, {"diverged"});
  for (const std::string name : {"metrics.csv", "report.html", "options.toml"}) {
    write_file("run/" + name, "mine");
    for (const char* mode : {"", " --resume"}) expect_refusal(train + " --out run" + mode, 1, {name, "--overwrite"});
    EXPECT_EQ(bytes_of("run/" + name), "mine");
    fs::remove("run/" + name);
  }
}

TEST_F(Train, ResumingKeepsWhatIsLeftOutAndRefusesWhatHasChanged) {
  const std::string recipe = train + " --mean 0.4 --std 0.2 --loss dice --classes 255,0";
  run(recipe + " --steps 3 --out whole");
  run(recipe + " --steps 1 --out run");
  const std::string again = " --steps 3 --out run --resume";
  expect_refusal(train + again + " --mean 0.5", 1, {"--mean was 0.4"});
  expect_refusal(train + again + " --loss bce", 1, {"--loss was dice"});
  expect_refusal(train + again + " --classes 0,255", 1, {"--classes", "255 -> background"});
  run("new unet --out other.onnx --filters 4 --depth 2 --dropout 0.1 --probabilities");
  expect_refusal("train other.onnx" + data + again, 1, {"graph"});
  run(train + " --steps 2 --out run --resume");
  run(train + again);
  EXPECT_TRUE(bytes_of("whole/last.onnx") == bytes_of("run/last.onnx"));
}

TEST_F(Train, NoOutputReplacesAnInput) {
  fs::copy("cells/images/cells_000.png", "a.png");
  fs::copy("a.png", "a_overlay.png");
  const std::string picture = bytes_of("a.png");
  for (const char* call :
       {"optimize unet.onnx a.png --targets a_overlay.png --loss mse --out new/../a_overlay.png",
        "optimize unet.onnx cells/images --targets cells/masks --out cells/masks/cells_001.png",
        "profile unet.onnx --size 16x16 --out unet.onnx", "profile unet.onnx --size 16x16 --trace ./unet.onnx",
        "infer unet.onnx a_overlay.png --out a.tif --overlay"}) {
    expect_refusal(call, 1, {"would replace the input"});
  }
  expect_refusal("infer unet.onnx a.png a_overlay.png --out new --overlay", 1, {"one name"});
  EXPECT_FALSE(fs::exists("new"));
  EXPECT_EQ(bytes_of("a_overlay.png"), picture);
}

TEST_F(Train, AModelOfValuesIsNoSegmenter) {
  run(train + " --steps 1 --out masks");
  const std::string pictures = " --images cells/images --targets cells/images";
  run("train masks/last.onnx --steps 1 --loss l1 --out run" + pictures);
  EXPECT_EQ(run("eval run/last.onnx" + pictures), run("eval run/last.onnx --loss l1" + pictures));
  run("infer run/last.onnx cells/images/cells_000.png --out plain.tif");
  run("infer run/last.onnx cells/images/cells_000.png --out values.tif --write values");
  EXPECT_EQ(read_image("plain.tif"), read_image("values.tif"));
}

TEST_F(Train, OptionsWithNoEffectAreRefused) {
  expect_refusal(train + " --out run --loss mse --ignore-label 9", 1, {"--ignore-label", "mse"});
  for (const char* idle : {"--loss l1 --class-weights 1,2", "--optimizer sgd --beta1 0.9", "--lr-every 10",
                           "--min-lr 0", "--focal-gamma 3"})
    expect_refusal(train + " --out run " + idle, 1, {"no effect"});
  run("new unet --out three.onnx --filters 2 --depth 1 --classes 3");
  expect_refusal("infer three.onnx cells/images --out new --threshold 0.5", 1, {"one output channel"});
  expect_refusal("infer unet.onnx cells/images --out new.npy --threshold 0.4", 1, {"--write masks"});
  expect_refusal("profile unet.onnx --size 16x16 --mode optimize", 1, {"give a --loss"});
}

TEST_F(Train, TheCommandLineWinsOverItsRivalsInAFile) {
  run(train + " --steps 1 --val-split 0.3 --out a");
  const auto named = run("train --config a/options.toml --val-images cells/images --val-masks cells/masks --out b");
  EXPECT_EQ(named["validation"]["samples"], 7);
  EXPECT_EQ(run("train --config b/options.toml --val-split 0.3 --optimizer sgd --out c")["validation"]["samples"], 2);
  run("train --config c/options.toml --out d");
  EXPECT_TRUE(bytes_of("c/last.onnx") == bytes_of("d/last.onnx"));
  write_file("anew.toml", "overwrite = true");
  write_file("on.toml", "resume = true");
  run(train + " --steps 1 --config on.toml --overwrite --out a");
  EXPECT_NE(attempt(train + " --steps 2 --config anew.toml --resume --out a").err.find("resuming"), std::string::npos);
}

TEST_F(Train, ItsReportKeepsNamesAsText) {
  for (const fs::path folder : {"cells/images", "cells/masks"})
    fs::rename(folder / "cells_000.png", folder / "<b>.png");
  run(train + " --steps 1 --classes <b>0=0,<b>1=255 --out <b>run");
  const std::string page = bytes_of("<b>run/report.html");
  for (const std::string name : {".png", "run"}) {
    EXPECT_NE(page.find("&#60;b&#62;" + name), std::string::npos) << name;
    EXPECT_EQ(page.find("<b>" + name), std::string::npos) << name;
  }
}

TEST_F(Train, WrongCallsAndWrongInputDiffer) {
  expect_refusal(train + " --out run --epocs 3", 2, {"--epocs", "Did you mean --epochs?"});
  expect_refusal(train + " --out run --batch-size=3", 2, {"Did you mean --batch?"});
  expect_refusal("trian unet.onnx", 2, {"Did you mean train?"});
  expect_refusal(train, 2, {"--out is required"});
  expect_refusal(train + " --out run --lr fast", 2, {"--lr", "'fast'"});
  expect_refusal(train + " --out run --loss ce", 1, {"one", "bce"});
  expect_refusal(train + " --out run --crop 8x8x8", 1, {"--crop", "3 axes"});
  expect_refusal(train + " --out run --freeze *", 1, {"nothing to train"});
  expect_refusal(train + " --out run --memory 1KiB", 1, {"KiB"});
  expect_refusal(train + " --out run --devices cuda:99", 1, {"cuda:99"});
  EXPECT_FALSE(fs::exists("run"));
  EXPECT_NE(attempt("train --help").out.find("Examples:"), std::string::npos);
}

TEST_F(Train, ProfileAnswersWhetherItFits) {
  const auto roomy = run("profile unet.onnx --size 64x64 --run --steps 1");
  EXPECT_EQ(roomy["fits"], true);
  EXPECT_GT(roomy["step_seconds"], 0);
  EXPECT_GT(roomy["host_bytes"], roomy["devices"][0]["planned_bytes"]);
  EXPECT_LT(run("profile unet.onnx --size 64x64 --mode infer")["devices"][0]["flops"], roomy["devices"][0]["flops"]);
  EXPECT_EQ(run("profile unet.onnx --size 64x64 --memory 1KiB")["fits"], false);
}

TEST_F(Train, ProfileCountsTheHostAndFindsTheLargestImage) {
  // The device is allowed what the step needs, but no host has that much.
  EXPECT_EQ(run("profile unet.onnx --size 1000000x1000000 --memory 9000000GiB")["fits"], false);
  const auto largest = run("profile unet.onnx --size 64x64 --memory 64MiB --freeze-bn --largest")["largest"];
  const auto notes_at = [&](int64_t side) {
    const std::string size = std::to_string(side) + "x" + std::to_string(side);
    return run("profile unet.onnx --memory 64MiB --freeze-bn --size " + size)["notes"].size();
  };
  EXPECT_EQ(notes_at(largest["size"][0]), 0);
  EXPECT_GT(largest["size_within_25_percent"][0], largest["size"][0]);
  EXPECT_GT(notes_at(2 * largest["size"][0].get<int64_t>()), 0);
}

TEST_F(Train, TheLargestImageOfAThinStripIsAtLeastTheOneThatFits) {
  const auto largest = run("profile unet.onnx --size 16x4096 --memory 64MiB --freeze-bn --largest")["largest"];
  ASSERT_GE(largest["batch"], 1);
  ASSERT_EQ(largest["size"].size(), 2);
  EXPECT_GE(largest["size"][1], 4096);
}

TEST_F(Train, DevicesMayBeCountedAndMeshed) {
  const auto plan = run("profile unet.onnx --size 64x64 --devices 4xCPU --mesh 2x2");
  EXPECT_EQ(plan["devices"].size(), 4);
  EXPECT_EQ(plan["mesh"], nlohmann::json({2, 2}));
  expect_refusal("profile unet.onnx --size 64x64 --devices 0xcpu", 1, {"0xcpu", "from 1 to"});
}

// In a process of its own, since a signal's request to stop stays.
TEST_F(Train, SigtermFinishesTheStepAndSaves) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto interrupt = [&] {
    const std::jthread sender([] {
      while (!fs::exists("run/options.toml")) std::this_thread::sleep_for(std::chrono::milliseconds(5));
      std::raise(SIGTERM);
    });
    const Outcome outcome = attempt(train + " --steps 1000000 --out run");
    const int status = fs::exists("run/last.onnx") && fs::exists("run/checkpoint.bin") ? outcome.status : 0;
    fs::remove_all(fs::current_path());
    _exit(status);
  };
  EXPECT_EXIT(interrupt(), ::testing::ExitedWithCode(128 + SIGTERM), "");
}

}  // namespace
}  // namespace ortrain::testing
