// From the bytes of a file to numbers: what all formats share.
#pragma once

#include <filesystem>
#include <string_view>

#include "data/raster/raster.h"

namespace ortrain::data {

// How one number is stored.
struct NumberType {
  enum class Kind { unsigned_integer, signed_integer, real };
  Kind kind = Kind::unsigned_integer;
  int bytes = 1;
  bool big_endian = false;

  bool is_integer() const { return kind != Kind::real; }
  bool is_supported() const;
  void convert(const uint8_t* from, int64_t count, float* to) const;
};

[[noreturn]] void fail_damaged(const std::filesystem::path& path, std::string_view cause);

class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  int64_t size() const { return size_; }
  // A file that ends too soon is reported as truncated.
  void read(int64_t offset, void* bytes, int64_t count) const;
  std::string first_bytes(int64_t most) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
  int64_t size_ = 0;
};

// The unsigned number of `count` bytes at `offset`; bytes past the end count as zeros.
uint64_t number_at(std::string_view bytes, uint64_t offset, int count, bool big_endian = false);

inline constexpr double kBestDeflateRatio = 1032;

// A decoded image in memory, in its stored type.
class Pixels {
 public:
  // Refuses a size that a file of `path` cannot hold at `best_ratio` of compression, or that is beyond all reason.
  static void require_plausible(const std::filesystem::path& path, const Shape& shape, double bits, double best_ratio);

  Pixels(Shape shape, NumberType type);  // Zeros, which take no memory until they are written.
  int64_t bytes() const { return element_count(shape_) * type_.bytes; }
  uint8_t* row(int64_t index) { return storage_.get() + index * (bytes() / shape_.front()); }
  Raster raster() const;

 private:
  Shape shape_;
  NumberType type_;
  std::shared_ptr<uint8_t> storage_;
};

// A packed array that starts at `offset` of a file. The file is open only during a read, so there may be any number.
Raster raw_file(const std::filesystem::path& path, int64_t offset, const Shape& shape, NumberType type);

}  // namespace ortrain::data
