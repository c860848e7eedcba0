// Keeps a command from writing over what it reads.
#pragma once

#include <filesystem>
#include <map>
#include <vector>

namespace ortrain {

class InputGuard {
 public:
  // A folder stands for the files in it. Paths that are empty or absent are passed over.
  explicit InputGuard(const std::vector<std::filesystem::path>& inputs);

  // Throws an Error if `output` is one of the inputs, under whatever name.
  void require_apart(const std::filesystem::path& output) const;

 private:
  using FileId = std::pair<uint64_t, uint64_t>;  // Device and inode.

  void add(const std::filesystem::path& file);

  std::map<FileId, std::filesystem::path> files_;
};

}  // namespace ortrain
