#include "training/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "runtime/error.h"

namespace ortrain {
namespace {

namespace fs = std::filesystem;

constexpr std::array kResults = {kCheckpointFile, kPreviousCheckpointFile, kLastModelFile, kBestModelFile};

// The system drops the lock when its holder dies, however that happens.
int lock_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  const int lock = error ? -1 : open((folder / ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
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
    const bool ours = std::ranges::any_of(kResults, is_its) || is_its(kMetricsFile) || is_its(kReportFile);
    if (ours && name.ends_with(".partial")) fs::remove(entry.path(), ignored);
  }
}

}  // namespace

void require_usable(const fs::path& folder, Earlier earlier) {
  const auto holds = [&](const char* name) { return fs::exists(folder / name); };
  if (earlier == Earlier::overwrite || std::ranges::none_of(kResults, holds)) return;
  if (earlier == Earlier::refuse) {
    fail("'{}' holds an earlier run. Go on with it by --resume, replace it by --overwrite, or choose another --out.",
         folder.string());
  }
  if (holds(kLastModelFile) && !holds(kCheckpointFile) && !holds(kPreviousCheckpointFile)) {
    fail(
        "'{}' holds a trained model but no checkpoint to resume. Train that model with another --out, or replace it by "
        "--overwrite.",
        folder.string());
  }
}

RunFolder::RunFolder(fs::path path, Earlier earlier)
    : path_(std::move(path)), lock_(lock_folder(path_)), holds_unwanted_run_(earlier == Earlier::overwrite) {
  try {
    require_usable(path_, earlier);
    remove_partial_files(path_);
  } catch (...) {
    close(lock_);
    throw;
  }
}

RunFolder::~RunFolder() { close(lock_); }

void RunFolder::prepare_to_write() {
  if (!holds_unwanted_run_) return;
  for (const char* name : kResults) fs::remove(path_ / name);
  holds_unwanted_run_ = false;
}

std::optional<Checkpoint> latest_checkpoint(const fs::path& folder) {
  const fs::path newest = folder / kCheckpointFile;
  const fs::path previous = folder / kPreviousCheckpointFile;
  if (!fs::exists(newest)) return fs::exists(previous) ? std::optional(read_checkpoint(previous)) : std::nullopt;
  try {
    return read_checkpoint(newest);
  } catch (const Error& error) {
    if (!fs::exists(previous)) fail("{} Restore it from a backup, or begin again with --overwrite.", error.what());
    fail("{} Remove it, and --resume goes on from the one before, '{}'.", error.what(), previous.string());
  }
}

}  // namespace ortrain
