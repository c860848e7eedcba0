// Files that appear whole or not at all.
#pragma once

#include <filesystem>
#include <string_view>

namespace ortrain {

// Written under a hidden name beside its target, which commit() then replaces. Without commit() it is removed.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path target);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  const std::filesystem::path& target() const { return target_; }
  // For libraries that write by themselves.
  const std::filesystem::path& temporary() const { return temporary_; }
  int descriptor() const { return descriptor_; }

  void append(const void* data, size_t bytes);
  void append(std::string_view bytes) { append(bytes.data(), bytes.size()); }
  void write_at(int64_t offset, const void* data, size_t bytes);
  // A durable file reaches the disk before it takes the target's name, and so survives a power cut.
  void commit(bool durable = true);

 private:
  [[noreturn]] void report_failure() const;

  std::filesystem::path target_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
  int64_t end_ = 0;
};

void write_file(const std::filesystem::path& path, std::string_view content);

}  // namespace ortrain
