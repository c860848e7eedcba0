// The folder that a training run writes, held against other runs.
#pragma once

#include <filesystem>
#include <optional>

#include "training/checkpoint.h"

namespace ortrain {

// What to do if the folder holds an earlier run.
enum class Earlier { refuse, resume, overwrite };

// Throws an Error if the folder holds an earlier run that may not be replaced or cannot be resumed.
void require_usable(const std::filesystem::path& folder, Earlier earlier);

class RunFolder {
 public:
  // Makes the folder if need be. Throws an Error if a living run holds it, or as require_usable() does.
  RunFolder(std::filesystem::path path, Earlier earlier);
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  // Call before writing a checkpoint. The first call removes a run that is to be overwritten, which thus stays whole
  // until the new run has something to show.
  void prepare_to_write();
  bool holds_unwanted_run() const { return holds_unwanted_run_; }

 private:
  std::filesystem::path path_;
  int lock_ = -1;
  bool holds_unwanted_run_ = false;
};

inline constexpr const char* kCheckpointFile = "checkpoint.bin";
inline constexpr const char* kPreviousCheckpointFile = "checkpoint.previous.bin";
inline constexpr const char* kLastModelFile = "last.onnx";
inline constexpr const char* kBestModelFile = "best.onnx";
inline constexpr const char* kMetricsFile = "metrics.csv";
inline constexpr const char* kReportFile = "report.html";
inline constexpr const char* kEventsFolder = "tensorboard";

// The newest checkpoint in a run's folder, if there is one.
std::optional<Checkpoint> latest_checkpoint(const std::filesystem::path& folder);

}  // namespace ortrain
