// The disk tier of one device.
#pragma once

#include <cstdint>
#include <filesystem>

namespace ortrain {

// The file has no name, so it vanishes with the process, however that ends.
class SpillFile {
 public:
  // Reserves the space at once: a disk that is too small is an Error before the first step.
  SpillFile(const std::filesystem::path& directory, int64_t bytes);
  ~SpillFile();
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;

  int64_t bytes() const { return bytes_; }
  void read(int64_t offset, std::byte* data, int64_t bytes) const;
  void write(int64_t offset, const std::byte* data, int64_t bytes) const;

 private:
  [[noreturn]] void report(int cause) const;

  std::filesystem::path directory_;
  int64_t bytes_;
  int descriptor_ = -1;
};

}  // namespace ortrain
