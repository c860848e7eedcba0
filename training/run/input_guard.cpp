#include "training/run/input_guard.h"

#include <sys/stat.h>

#include "runtime/error.h"

namespace ortrain {

namespace fs = std::filesystem;

InputGuard::InputGuard(const std::vector<fs::path>& inputs) {
  for (const fs::path& input : inputs) {
    add(input);
    std::error_code no_folder;
    for (const fs::directory_entry& entry : fs::directory_iterator(input, no_folder)) add(entry.path());
  }
}

void InputGuard::add(const fs::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) == 0 && S_ISREG(status.st_mode))
    files_.try_emplace({status.st_dev, status.st_ino}, file);
}

void InputGuard::require_apart(const fs::path& output) const {
  // The path may lead through a folder that is yet to be made, and out again.
  std::error_code ignored;
  struct stat status{};
  if (stat(fs::weakly_canonical(output, ignored).c_str(), &status) != 0) return;
  const auto input = files_.find({status.st_dev, status.st_ino});
  if (input == files_.end()) return;
  fail("writing '{}' would replace the input '{}'. Write elsewhere, or use a copy of that input.", output.string(),
       input->second.string());
}

}  // namespace ortrain
