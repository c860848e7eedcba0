#include "training/run/checkpoint.h"

#include <zlib.h>

#include <bit>
#include <fstream>
#include <utility>

#include "runtime/error.h"
#include "runtime/units.h"

namespace ortrain {
namespace {

static_assert(std::endian::native == std::endian::little, "checkpoints are little-endian");

constexpr std::string_view kMagic = "ORTRCKPT";
constexpr int64_t kVersion = 2;
enum Entry : int64_t { kEnd, kText, kTensor };

uint32_t extend(uint32_t checksum, const void* data, size_t bytes) {
  return bytes == 0 ? checksum : crc32_z(checksum, static_cast<const Bytef*>(data), bytes);
}

// Checks every size against what is left of the file before it takes memory.
class Reader {
 public:
  explicit Reader(const std::filesystem::path& path) : path_(path), file_(path, std::ios::binary) {
    std::error_code error;
    left_ = static_cast<int64_t>(std::filesystem::file_size(path, error));
    if (!file_ || error) fail("cannot read the checkpoint '{}'. Check that it exists and is readable.", path.string());
  }

  void require(bool sound, const char* fault) const {
    if (!sound) fail("the checkpoint '{}' is damaged: {}.", path_.string(), fault);
  }

  void get(void* data, int64_t bytes) {
    require(bytes <= left_ && file_.read(static_cast<char*>(data), bytes), "it ends too soon");
    left_ -= bytes;
    checksum_ = extend(checksum_, data, bytes);
  }

  int64_t number(int64_t most = INT64_MAX) {
    int64_t value = 0;
    get(&value, sizeof value);
    require(value >= 0 && value <= most, "it ends too soon, or a size in it is wrong");
    return value;
  }

  std::string text(int64_t bytes) {
    std::string value(bytes, '\0');
    get(value.data(), bytes);
    return value;
  }
  std::string text() { return text(number(left_)); }

  Tensor tensor() {
    const auto dtype = static_cast<DType>(number(static_cast<int64_t>(DType::i64)));
    Shape shape(number(kMaxRank));
    int64_t room = left_ / size_of(dtype);
    for (int64_t& extent : shape) {
      extent = number(room);
      room /= std::max<int64_t>(extent, 1);
    }
    Tensor value(shape, dtype);
    get(value.data(), value.bytes());
    return value;
  }

  void finish() {
    const int64_t expected = checksum_;
    require(number() == expected && left_ == 0, "its checksum does not match");
  }

 private:
  std::filesystem::path path_;
  std::ifstream file_;
  int64_t left_ = 0;
  uint32_t checksum_ = 0;
};

}  // namespace

CheckpointWriter::CheckpointWriter(const std::filesystem::path& path) : file_(path) {
  put(kMagic.data(), kMagic.size());
  put(kVersion);
}

void CheckpointWriter::put(const void* data, size_t bytes) {
  constexpr size_t kBuffered = 256 * kKiB;
  checksum_ = extend(checksum_, data, bytes);
  if (pending_.size() + bytes > kBuffered) file_.append(std::exchange(pending_, {}));
  if (bytes > kBuffered) {
    file_.append(data, bytes);
  } else if (bytes > 0) {
    pending_.append(static_cast<const char*>(data), bytes);
  }
}

void CheckpointWriter::put(const std::string& text) {
  put(std::ssize(text));
  put(text.data(), text.size());
}

void CheckpointWriter::add(const std::string& name, const Tensor& tensor) {
  put(kTensor);
  put(name);
  put(static_cast<int64_t>(tensor.dtype()));
  put(std::ssize(tensor.shape()));
  for (const int64_t extent : tensor.shape()) put(extent);
  put(tensor.data(), tensor.bytes());
}

void CheckpointWriter::add(const std::string& name, const std::string& text) {
  put(kText);
  put(name);
  put(text);
}

void CheckpointWriter::commit(const std::filesystem::path& previous) {
  put(kEnd);
  put(static_cast<int64_t>(checksum_));
  file_.append(pending_);
  // Only now is it certain that the disk has room. A crash between the two renames leaves `previous` to go on from.
  std::error_code first_checkpoint;
  std::filesystem::rename(file_.target(), previous, first_checkpoint);
  file_.commit();
}

Checkpoint read_checkpoint(const std::filesystem::path& path) {
  Reader reader(path);
  reader.require(reader.text(kMagic.size()) == kMagic, "it does not begin as a checkpoint does");
  const int64_t version = reader.number();
  if (version < 1 || version > kVersion) {
    fail(
        "the checkpoint '{}' has version {}, but this ortrain reads up to {}: it is damaged, or needs a newer "
        "ortrain.",
        path.string(), version, kVersion);
  }
  Checkpoint checkpoint{.version = version};
  for (int64_t entry = reader.number(kTensor); entry != kEnd; entry = reader.number(kTensor)) {
    const std::string name = reader.text();
    if (entry == kText) {
      checkpoint.texts[name] = reader.text();
    } else {
      checkpoint.tensors[name] = reader.tensor();
    }
  }
  reader.finish();
  return checkpoint;
}

}  // namespace ortrain
