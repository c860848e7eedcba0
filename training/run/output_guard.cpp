#include "training/run/output_guard.h"

#include <sys/stat.h>
#include <unistd.h>

#include <climits>

#include "data/output/writer.h"
#include "runtime/error.h"

namespace ortrain {

namespace fs = std::filesystem;

namespace {

void require_short_names(const fs::path& path) {
  for (const fs::path& name : path) {
    if (name.native().size() > NAME_MAX)
      fail("cannot write '{}': a name may have at most {} bytes. Use a shorter one.", path.string(), NAME_MAX);
  }
}

}  // namespace

OutputGuard::OutputGuard(const std::vector<fs::path>& inputs) {
  for (const fs::path& input : inputs) {
    add(input);
    std::error_code no_folder;
    for (const fs::directory_entry& entry : fs::directory_iterator(input, no_folder)) add(entry.path());
  }
}

void OutputGuard::add(const fs::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) == 0 && (S_ISREG(status.st_mode) || data::is_image_name(file)))
    files_.try_emplace({status.st_dev, status.st_ino}, file);
}

void OutputGuard::require_apart(const fs::path& output) const {
  // The path may lead through a folder that is yet to be made, and out again.
  std::error_code ignored;
  struct stat status{};
  if (stat(fs::weakly_canonical(output, ignored).c_str(), &status) != 0) return;
  const auto input = files_.find({status.st_dev, status.st_ino});
  if (input == files_.end()) return;
  fail("writing '{}' would replace the input '{}'. Write elsewhere, or use a copy of that input.", output.string(),
       input->second.string());
}

void OutputGuard::require_file_writable(const fs::path& output) const {
  require_short_names(output);
  require_apart(output);
  std::error_code absent;
  const fs::file_status status = fs::status(output, absent);
  // The rename that publishes a file would take the place of a device, too.
  if (fs::exists(status) && !fs::is_regular_file(status))
    fail("cannot write '{}': it is a folder, or no ordinary file. Choose another name.", output.string());
  require_folder_writable(output.parent_path());
}

void require_folder_writable(const fs::path& folder) {
  require_short_names(folder);
  fs::path present = fs::absolute(folder / ".").lexically_normal();
  std::error_code absent;
  while (!fs::exists(present, absent) && present.has_relative_path()) present = present.parent_path();
  if (!fs::is_directory(present, absent) || access(present.c_str(), W_OK | X_OK) != 0) {
    fail("cannot write to the folder '{}': '{}' is {}. Choose another place.", folder.string(), present.string(),
         fs::is_directory(present, absent) ? "not writable" : "a file");
  }
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  if (!folder.empty()) fs::create_directories(folder, error);
  if (error) fail("cannot make the folder '{}': {}. Choose another --out.", folder.string(), error.message());
}

}  // namespace ortrain
