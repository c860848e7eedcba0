// Tells the results that ortrain wrote into a folder from other people's files.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace ortrain {

// A hidden file in the folder lists each result with its size and time. One that was edited since is someone's work.
class ResultMarks {
 public:
  explicit ResultMarks(const std::filesystem::path& folder);

  // Throws an Error if the file exists and is not as ortrain left it.
  void require_replaceable(const std::filesystem::path& file) const;
  void mark(const std::filesystem::path& file) const;

 private:
  std::string name_of(const std::filesystem::path& file) const;

  std::filesystem::path list_;
  std::map<std::string, std::string> stamps_;  // By the path below the folder.
};

}  // namespace ortrain
