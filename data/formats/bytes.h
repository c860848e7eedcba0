// From the bytes of a file to numbers: what all formats share.
#pragma once

#include <filesystem>
#include <string_view>

#include "data/raster/raster.h"

namespace ortrain::data {

// Bytes that begin as zeros. Large blocks come from the system and go straight back to it, so that the process's memory
// follows what it holds.
class Block {
 public:
  explicit Block(int64_t bytes);

  uint8_t* data() { return bytes_.get(); }
  const uint8_t* data() const { return bytes_.get(); }
  int64_t size() const { return bytes_.get_deleter().size; }

 private:
  struct Release {
    int64_t size;
    void operator()(uint8_t* bytes) const;
  };
  std::unique_ptr<uint8_t, Release> bytes_;
};

// How one number is stored in a file.
struct NumberType {
  enum class Kind { unsigned_integer, signed_integer, real };
  Kind kind = Kind::unsigned_integer;
  int bytes = 1;
  bool big_endian = false;

  // NumPy's name, such as "<u2". It is not supported if that is none of plain numbers.
  static NumberType named(std::string_view name);
  bool is_integer() const { return kind != Kind::real; }
  bool is_supported() const;
  // The narrowest coding that holds it; floats for all that is wider than 16 bits.
  Coding coding() const;
  void convert(const uint8_t* from, int64_t count, void* to) const;
  Block converted(Block numbers) const;
  bool operator==(const NumberType&) const = default;
};

// Sets every element of a block to the closest that the coding has to `value`.
void fill(Block& block, Coding coding, float value);

[[noreturn]] void fail_damaged(const std::filesystem::path& path, std::string_view cause);
[[noreturn]] void fail_changed(const std::filesystem::path& path);

class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  int64_t size() const { return size_; }
  // A file that ends too soon is reported as truncated.
  void read(int64_t offset, void* bytes, int64_t count) const;
  // As many of them as the file has.
  std::string bytes_at(int64_t offset, int64_t most) const;
  std::string first_bytes(int64_t most) const { return bytes_at(0, most); }

 private:
  std::filesystem::path path_;
  int descriptor_;
  int64_t size_ = 0;
};

// The unsigned number of `count` bytes at `offset`; bytes past the end count as zeros.
uint64_t number_at(std::string_view bytes, uint64_t offset, int count, bool big_endian = false);

inline constexpr double kBestDeflateRatio = 1032;

// For what is decoded whole. Refuses a size that a file of `path` cannot hold at `best_ratio` of compression, or that
// is beyond all reason.
void require_plausible(const std::filesystem::path& path, const Shape& shape, double bits, double best_ratio);

// A packed array that starts at `offset` of a file. The file is open only during a read, so there may be any number.
Raster raw_file(const std::filesystem::path& path, int64_t offset, const Shape& shape, NumberType type);

}  // namespace ortrain::data
