// Zip files. Nothing in one is ever written to the disk under its own name.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace ortrain {

// Absent if the file is no zip file, or has no such member. Throws an Error if that is damaged, or over `most` bytes.
std::optional<std::string> read_member(const std::filesystem::path& archive, const std::string& name, int64_t most);

// Names and contents. Whole or not at all.
void write_archive(const std::filesystem::path& file, const std::vector<std::pair<std::string, std::string>>& members);

}  // namespace ortrain
