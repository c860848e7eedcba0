#include "training/run/result_marks.h"

#include <sys/stat.h>

#include <fstream>

#include "runtime/error.h"

namespace ortrain {
namespace {

// Empty if there is no such file.
std::string stamp_of(const std::filesystem::path& file) {
  struct stat status{};
  if (lstat(file.c_str(), &status) != 0) return "";
  return text("{} {}.{:09}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

}  // namespace

// Entries are "STAMP/NAME\0", since no stamp holds the first and no path the second. The last for a name counts.
ResultMarks::ResultMarks(const std::filesystem::path& folder) : list_(folder / ".ortrain-results") {
  std::ifstream list(list_, std::ios::binary);
  for (std::string stamp, name; std::getline(list, stamp, '/') && std::getline(list, name, '\0');)
    stamps_[name] = stamp;
}

std::string ResultMarks::name_of(const std::filesystem::path& file) const {
  return file.lexically_relative(list_.parent_path());
}

void ResultMarks::require_replaceable(const std::filesystem::path& file) const {
  const std::string stamp = stamp_of(file);
  const auto marked = stamps_.find(name_of(file));
  if (stamp.empty() || (marked != stamps_.end() && marked->second == stamp)) return;
  fail("'{}' is in the way, and ortrain did not write it as it is. Choose another --out, or replace it by --overwrite.",
       file.string());
}

void ResultMarks::mark(const std::filesystem::path& file) const {
  std::ofstream list(list_, std::ios::binary | std::ios::app);
  list << stamp_of(file) + '/' + name_of(file) + '\0' << std::flush;
  if (!list) fail("cannot write '{}'. Free some space, or choose another --out.", list_.string());
}

}  // namespace ortrain
