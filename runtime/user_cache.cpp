#include "runtime/user_cache.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "runtime/atomic_file.h"
#include "runtime/error.h"
#include "runtime/random.h"

namespace ortrain {
namespace {

using std::filesystem::path;

path cache_folder() {
  if (const char* own = std::getenv("ORTRAIN_CACHE")) return own;
  if (const char* caches = std::getenv("XDG_CACHE_HOME")) return path(caches) / "ortrain";
  const char* home = std::getenv("HOME");
  return path(home == nullptr ? "." : home) / ".cache" / "ortrain";
}

// A file for each key, holding the key and the content, so that processes that write together lose nothing.
path file_of(const std::string& kind, const std::string& key) {
  uint64_t hash = 0;
  for (const char letter : key) hash = subkey(hash, static_cast<unsigned char>(letter));
  return cache_folder() / kind / text("{:016x}", hash);
}

}  // namespace

std::string read_from_cache(const std::string& kind, const std::string& key) {
  std::ifstream file(file_of(kind, key));
  std::string stored_key;
  if (!std::getline(file, stored_key) || stored_key != key) return "";
  return {std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>()};
}

void write_to_cache(const std::string& kind, const std::string& key, const std::string& content) {
  const path file = file_of(kind, key);
  std::error_code ignored;
  std::filesystem::create_directories(file.parent_path(), ignored);
  try {
    write_file(file, key + "\n" + content);
  } catch (const Error&) {
    return;
  }
}

}  // namespace ortrain
