#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <sstream>

#include "runtime/error.h"
#include "tests/support/support.h"
#include "training/run/run_folder.h"

namespace ortrain {
namespace {

using testing::expect_error;

class CheckpointTest : public ::testing::Test {
 protected:
  void save(const Tensor& weight) const {
    CheckpointWriter writer(folder / kCheckpointFile);
    writer.add("weight", weight);
    writer.add("note", std::string("two\0lines\n", 10));
    writer.commit(folder / kPreviousCheckpointFile);
  }
  Tensor latest() const { return latest_checkpoint(folder.path())->tensors.at("weight"); }

  testing::ScratchFolder folder;
  Tensor small = testing::random_tensor({2, 3}, 1);
  Tensor large = testing::random_tensor({300, 400}, 2);
};

TEST_F(CheckpointTest, GivesBackWhatWasSaved) {
  EXPECT_FALSE(latest_checkpoint(folder.path()));
  save(large);
  EXPECT_EQ(latest(), large);
  EXPECT_EQ(latest_checkpoint(folder.path())->texts.at("note").size(), 10);
}

TEST_F(CheckpointTest, EveryChangedByteAndEveryCutIsNoticed) {
  save(small);
  const std::string sound = (std::ostringstream() << std::ifstream(folder / kCheckpointFile).rdbuf()).str();
  for (size_t at = 0; at < sound.size(); ++at) {
    std::string changed = sound;
    changed[at] ^= 0x40;
    for (const std::string& bytes : {changed, sound.substr(0, at)}) {
      std::ofstream(folder / "damaged") << bytes;
      expect_error([&] { read_checkpoint(folder / "damaged"); }, {"damaged"});
    }
  }
}

TEST_F(CheckpointTest, ADamagedOneLeavesTheOneBefore) {
  save(small);
  save(large);
  std::filesystem::resize_file(folder / kCheckpointFile, 1000);
  expect_error([&] { latest(); }, {"damaged", kPreviousCheckpointFile});
  std::filesystem::remove(folder / kCheckpointFile);
  EXPECT_EQ(latest(), small);
}

TEST_F(CheckpointTest, AFailedWriteLeavesTheEarlierOneAndNoLitter) {
  save(small);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{10000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  EXPECT_THROW(save(large), Error);
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(latest(), small);
  EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(folder.path())), 1);
}

TEST_F(CheckpointTest, AFolderIsNeitherSharedNorOverwrittenUnasked) {
  {
    const RunFolder living(folder.path(), Earlier::refuse);
    expect_error([&] { RunFolder(folder.path(), Earlier::resume); }, {"another run"});
    save(small);
  }
  expect_error([&] { RunFolder(folder.path(), Earlier::refuse); }, {"--resume", "--overwrite"});
  RunFolder replacing(folder.path(), Earlier::overwrite);
  EXPECT_EQ(latest(), small);
  write_file(replacing.place_of(kLastModelFile), "new");
  EXPECT_FALSE(exists(folder / kLastModelFile));
  replacing.publish();
  EXPECT_TRUE(exists(folder / kLastModelFile));
  EXPECT_FALSE(latest_checkpoint(folder.path()));
}

TEST_F(CheckpointTest, AReplacementThatWasCutShortIsFinished) {
  save(large);
  create_directory(folder / ".whole-run");
  std::filesystem::rename(folder / kCheckpointFile, folder / ".whole-run" / kCheckpointFile);
  save(small);
  write_file(folder / kBestModelFile, "old");
  EXPECT_EQ(latest(), large);
  const RunFolder resumed(folder.path(), Earlier::resume);
  EXPECT_EQ(read_checkpoint(folder / kCheckpointFile).tensors.begin()->second, large);
  EXPECT_FALSE(exists(folder / kBestModelFile));
}

}  // namespace
}  // namespace ortrain
