#include "data/output/spool.h"

#include <fcntl.h>
#include <unistd.h>

#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain::data {
namespace {

constexpr int64_t kMostInMemory = 8 * kMiB;

// Repeats pread or pwrite until all bytes have moved.
template <typename Call, typename Byte>
bool move_all(Call call, int descriptor, Byte* bytes, int64_t count, int64_t offset) {
  for (int64_t done = 0; done < count;) {
    const ssize_t moved = call(descriptor, bytes + done, count - done, offset + done);
    if (moved > 0) done += moved;
    if (moved == 0 || (moved < 0 && errno != EINTR)) return false;
  }
  return true;
}

}  // namespace

Spool::Spool(std::filesystem::path result, Shape shape, int element_bytes)
    : result_(std::move(result)), shape_(std::move(shape)), element_bytes_(element_bytes) {
  if (const int64_t bytes = element_count(shape_) * element_bytes; bytes <= kMostInMemory) {
    memory_.resize(bytes);
    return;
  }
  std::string name = (result_.parent_path() / ".ortrain-rows-XXXXXX").string();
  file_ = mkostemp(name.data(), O_CLOEXEC);
  require_io(file_ >= 0);
  unlink(name.c_str());
}

Spool::~Spool() {
  if (file_ >= 0) close(file_);
}

void Spool::require_io(bool done) const {
  if (done) return;
  fail("cannot write '{}': {}. Free some space on that disk, or write elsewhere.", result_.string(),
       std::generic_category().message(errno));
}

void Spool::put(const Region& region, const uint8_t* bytes) {
  if (file_ < 0) return copy_box(region, bytes, region, memory_.data(), whole(shape_), element_bytes_);
  for_each_run(region, shape_, [&](int64_t offset, int64_t count) {
    require_io(move_all(pwrite, file_, bytes, count * element_bytes_, offset * element_bytes_));
    bytes += count * element_bytes_;
  });
}

std::vector<uint8_t> Spool::fetch(const Region& region) const {
  std::vector<uint8_t> bytes(element_count(region) * element_bytes_);
  if (file_ < 0) {
    copy_box(region, memory_.data(), whole(shape_), bytes.data(), region, element_bytes_);
    return bytes;
  }
  uint8_t* to = bytes.data();
  for_each_run(region, shape_, [&](int64_t offset, int64_t count) {
    require_io(move_all(pread, file_, to, count * element_bytes_, offset * element_bytes_));
    to += count * element_bytes_;
  });
  return bytes;
}

void Spool::release(const Region& rows) const {
  if (file_ < 0) return;
  // A file system that cannot do this only keeps the space until the end.
  fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset_of(rows, whole(shape_)) * element_bytes_,
            element_count(rows) * element_bytes_);
}

}  // namespace ortrain::data
