// Finds out before any work whether a command can write its results, and that they spare what it reads.
#pragma once

#include <filesystem>
#include <map>
#include <vector>

namespace ortrain {

class OutputGuard {
 public:
  // A folder stands for the files in it. Paths that are empty or absent are passed over.
  explicit OutputGuard(const std::vector<std::filesystem::path>& inputs);

  // Throws an Error if `output` is one of the inputs, under whatever name.
  void require_apart(const std::filesystem::path& output) const;
  // Also if no file can be written there. Folders that are missing can be made.
  void require_file_writable(const std::filesystem::path& output) const;

 private:
  using FileId = std::pair<uint64_t, uint64_t>;  // Device and inode.

  void add(const std::filesystem::path& file);

  std::map<FileId, std::filesystem::path> files_;
};

// Throws an Error unless files can be written into the folder, once it is made.
void require_folder_writable(const std::filesystem::path& folder);
void make_folder(const std::filesystem::path& folder);

}  // namespace ortrain
