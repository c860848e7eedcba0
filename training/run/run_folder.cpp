#include "training/run/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "runtime/error.h"
#include "training/run/output_guard.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

constexpr std::array kResults = {kCheckpointFile, kPreviousCheckpointFile, kLastModelFile, kBestModelFile};
constexpr std::array kRecords = {kOptionFile, kMetricsFile, kReportFile};
constexpr const char* kLockFile = ".lock";

// A run that is to replace another is written to the first of these. When it is whole, that is renamed to the second
// while the old files go, and to the third while the new ones move in. So whoever comes after a crash can go on.
constexpr const char* kUnfinished = ".new-run";
constexpr const char* kWhole = ".whole-run";
constexpr const char* kMovingIn = ".moving-run";

void finish_replacing(const fs::path& folder) {
  if (fs::exists(folder / kWhole)) {
    for (const char* name : kResults) fs::remove(folder / name);
    for (const char* name : kRecords) fs::remove(folder / name);
    fs::rename(folder / kWhole, folder / kMovingIn);
  }
  if (!fs::exists(folder / kMovingIn)) return;
  for (const char* name : {kOptionFile, kLastModelFile, kBestModelFile, kCheckpointFile}) {
    if (fs::exists(folder / kMovingIn / name)) fs::rename(folder / kMovingIn / name, folder / name);
  }
  fs::remove_all(folder / kMovingIn);
}

bool begins_with(const fs::path& file, std::string_view opening) {
  std::string start(opening.size(), '\0');
  std::ifstream(file).read(start.data(), std::ssize(start));
  return start == opening;
}

// A run that ended before its first checkpoint leaves files that are not worth keeping. Anyone else's are.
void require_no_strangers(const fs::path& folder) {
  const bool has_had_a_run = fs::exists(folder / kLockFile);
  const std::pair<const char*, bool> files[] = {{kOptionFile, begins_with(folder / kOptionFile, kOptionFileOpening)},
                                                {kMetricsFile, begins_with(folder / kMetricsFile, kMetricsOpening)},
                                                {kReportFile, begins_with(folder / kReportFile, kReportOpening)},
                                                {kBestModelFile, true}};
  for (const auto& [name, looks_like_ours] : files) {
    if (!fs::exists(folder / name) || (has_had_a_run && looks_like_ours)) continue;
    fail(
        "'{}' is in the way: a run writes a file of that name. Move it, replace it by --overwrite, or choose another "
        "--out.",
        (folder / name).string());
  }
}

// The system drops the lock when its holder dies, however that happens.
int lock_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  const int lock = error ? -1 : open((folder / kLockFile).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (lock < 0) {
    fail("cannot write to the folder '{}': {}. Choose another --out.", folder.string(),
         error ? error.message() : std::generic_category().message(errno));
  }
  // Some cluster file systems have no locks. That is no reason not to train.
  if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(lock);
    fail("another run is writing to '{}' right now. Wait for it, or choose another --out.", folder.string());
  }
  return lock;
}

// What a killed run was in the middle of writing.
void remove_partial_files(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename().string();
    const auto is_its = [&](const char* result) { return name.starts_with(text(".{}.", result)); };
    const bool ours = std::ranges::any_of(kResults, is_its) || std::ranges::any_of(kRecords, is_its);
    if (ours && name.ends_with(".partial")) fs::remove(entry.path(), ignored);
  }
}

}  // namespace

fs::path saved_file(const fs::path& folder, const char* name) {
  if (fs::exists(folder / kWhole)) return folder / kWhole / name;
  return fs::exists(folder / kMovingIn / name) ? folder / kMovingIn / name : folder / name;
}

bool holds_checkpoint(const fs::path& folder) {
  return fs::exists(saved_file(folder, kCheckpointFile)) || fs::exists(saved_file(folder, kPreviousCheckpointFile));
}

bool is_run_folder(const fs::path& folder) { return begins_with(saved_file(folder, kOptionFile), kOptionFileOpening); }

void require_usable(const fs::path& folder, Earlier earlier) {
  require_folder_writable(folder);
  for (const char* name : kResults) OutputGuard({}).require_file_writable(folder / name);
  if (earlier == Earlier::overwrite || (earlier == Earlier::resume && holds_checkpoint(folder))) return;
  if (holds_checkpoint(folder)) {
    fail("'{}' holds an earlier run. Go on with it by --resume, replace it by --overwrite, or choose another --out.",
         folder.string());
  }
  if (fs::exists(folder / kLastModelFile) || (earlier == Earlier::refuse && fs::exists(folder / kBestModelFile))) {
    fail(
        "'{}' holds a trained model but no checkpoint to resume. Train that model with another --out, or replace it by "
        "--overwrite.",
        folder.string());
  }
  require_no_strangers(folder);
}

void require_inputs_safe(const fs::path& folder, Earlier earlier, const std::vector<fs::path>& inputs) {
  // A resumed run takes its weights from the checkpoint, so it may be given one of its own models.
  if (earlier == Earlier::resume && holds_checkpoint(folder)) return;
  const OutputGuard guard(inputs);
  for (const char* name : kResults) guard.require_apart(folder / name);
  // A run's own options may repeat it in place, and are written again.
  if (!begins_with(folder / kOptionFile, kOptionFileOpening)) guard.require_apart(folder / kOptionFile);
}

RunFolder::RunFolder(fs::path path, Earlier earlier) : path_(std::move(path)), lock_(lock_folder(path_)) {
  try {
    require_usable(path_, earlier);
    finish_replacing(path_);
    remove_partial_files(path_);
    fs::remove_all(path_ / kUnfinished);
    const auto holds = [&](const char* name) { return fs::exists(path_ / name); };
    holds_unwanted_run_ =
        earlier == Earlier::overwrite && (std::ranges::any_of(kResults, holds) || std::ranges::any_of(kRecords, holds));
    if (holds_unwanted_run_) fs::create_directory(path_ / kUnfinished);
  } catch (...) {
    close(lock_);
    throw;
  }
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  fs::remove_all(path_ / kUnfinished, ignored);
  close(lock_);
}

fs::path RunFolder::place_of(const char* name) const {
  return holds_unwanted_run_ ? path_ / kUnfinished / name : path_ / name;
}

void RunFolder::publish() {
  if (!holds_unwanted_run_) return;
  fs::rename(path_ / kUnfinished, path_ / kWhole);
  holds_unwanted_run_ = false;
  finish_replacing(path_);
}

std::optional<Checkpoint> latest_checkpoint(const fs::path& folder) {
  const fs::path newest = saved_file(folder, kCheckpointFile);
  const fs::path previous = saved_file(folder, kPreviousCheckpointFile);
  if (!fs::exists(newest)) return fs::exists(previous) ? std::optional(read_checkpoint(previous)) : std::nullopt;
  try {
    return read_checkpoint(newest);
  } catch (const Error& error) {
    if (!fs::exists(previous)) fail("{} Restore it from a backup, or begin again with --overwrite.", error.what());
    fail("{} Remove it, and --resume goes on from the one before, '{}'.", error.what(), previous.string());
  }
}

}  // namespace ortrain
