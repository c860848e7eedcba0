#include "executor/spill_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "executor/machine_limits.h"
#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {

SpillFile::SpillFile(const std::filesystem::path& directory, int64_t bytes)
    : directory_(spill_folder(directory)), bytes_(bytes) {
  std::error_code ignored;
  std::filesystem::create_directories(directory_, ignored);
  std::string name = directory_ / "ortrain-spill-XXXXXX";
  descriptor_ = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor_ < 0) report(errno);
  unlink(name.c_str());
  if (fallocate(descriptor_, 0, 0, bytes) != 0 && errno != EOPNOTSUPP) {
    const int cause = errno;
    close(descriptor_);
    report(cause);
  }
}

SpillFile::~SpillFile() { close(descriptor_); }

void SpillFile::read(int64_t offset, std::byte* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, data + done, bytes - done, offset + done);
    if (count == 0 || (count < 0 && errno != EINTR)) report(count == 0 ? EIO : errno);
    if (count > 0) done += count;
  }
}

void SpillFile::write(int64_t offset, const std::byte* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pwrite(descriptor_, data + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) report(errno);
    if (count > 0) done += count;
  }
}

void SpillFile::report(int cause) const {
  fail(
      "cannot spill {} to the disk at '{}': {}. Name a folder with that much room with --spill-dir, bound it "
      "with --disk, or raise --memory.",
      format_bytes(bytes_), directory_.string(), std::generic_category().message(cause));
}

}  // namespace ortrain
