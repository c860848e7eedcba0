#include "runtime/atomic_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "runtime/error.h"

namespace ortrain {
namespace {

// The target's name may be as long as a name can be. Its digest keeps two such names apart.
std::string hidden_name(const std::string& name) {
  constexpr size_t kMostKept = 200;
  const std::string kept =
      name.size() <= kMostKept ? name : text("{}.{:x}", name.substr(0, kMostKept), std::hash<std::string>()(name));
  return text(".{}.{}.partial", kept, getpid());
}

}  // namespace

AtomicFile::AtomicFile(std::filesystem::path target)
    : target_(std::move(target)),
      temporary_(target_.parent_path() / hidden_name(target_.filename())),
      descriptor_(open(temporary_.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) report_failure();
}

AtomicFile::~AtomicFile() {
  if (descriptor_ < 0) return;
  close(descriptor_);
  unlink(temporary_.c_str());
}

void AtomicFile::append(const void* data, size_t bytes) { write_at(end_, data, bytes); }

void AtomicFile::write_at(int64_t offset, const void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) report_failure();
    if (count > 0) done += count;
  }
  end_ = std::max<int64_t>(end_, offset + bytes);
}

void AtomicFile::commit(bool durable) {
  if ((durable && fsync(descriptor_) != 0) || rename(temporary_.c_str(), target_.c_str()) != 0) report_failure();
  close(descriptor_);
  descriptor_ = -1;
}

void AtomicFile::report_failure() const {
  const int cause = errno;
  const bool full = cause == ENOSPC || cause == EDQUOT || cause == EFBIG;
  fail("cannot write '{}': {}. {}", target_.string(), std::generic_category().message(cause),
       full ? "The disk is full: free some space or write elsewhere." : "Choose a place that exists and is writable.");
}

void write_file(const std::filesystem::path& path, std::string_view content) {
  AtomicFile file(path);
  file.append(content);
  file.commit();
}

}  // namespace ortrain
