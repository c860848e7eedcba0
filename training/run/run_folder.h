// The folder that a training run writes, held against other runs.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "training/run/checkpoint.h"

namespace ortrain {

// What to do if the folder holds an earlier run.
enum class Earlier { refuse, resume, overwrite };

// Throws an Error if the folder holds an earlier run that may not be replaced or cannot be resumed, or someone's own
// file under the name of a run's.
void require_usable(const std::filesystem::path& folder, Earlier earlier);
// Throws an Error if the run would replace one of its own inputs.
void require_inputs_safe(const std::filesystem::path& folder, Earlier earlier,
                         const std::vector<std::filesystem::path>& inputs);

class RunFolder {
 public:
  // Makes the folder if need be. Throws an Error if a living run holds it, or as require_usable() does.
  RunFolder(std::filesystem::path path, Earlier earlier);
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  // Where to write a model, a checkpoint or the options. While the folder holds a run that is to be overwritten, that
  // is a hidden place, which is dropped if this run fails.
  std::filesystem::path place_of(const char* name) const;
  // Call when the checkpoint, the last model and the options are written. The first call puts them in the place of a
  // run that is to be overwritten.
  void publish();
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
inline constexpr const char* kOptionFile = "options.toml";
inline constexpr const char* kEventsFolder = "tensorboard";

// How a run's own files begin, which tells them from other people's.
inline constexpr std::string_view kMetricsOpening = "epoch,step";
inline constexpr std::string_view kReportOpening = R"(<!doctype html><html lang="en" class="ortrain-run">)";
inline constexpr std::string_view kOptionFileOpening = "# Repeat this run with: ortrain train";

// Where the saved run's file of that name is to be read.
std::filesystem::path saved_file(const std::filesystem::path& folder, const char* name);
// Whether a run has ever begun there.
bool is_run_folder(const std::filesystem::path& folder);
bool holds_checkpoint(const std::filesystem::path& folder);
// The newest checkpoint in a run's folder, if there is one.
std::optional<Checkpoint> latest_checkpoint(const std::filesystem::path& folder);

}  // namespace ortrain
