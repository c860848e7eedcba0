#include "backends/cuda/ranking_cache.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <numeric>

#include "runtime/atomic_file.h"
#include "runtime/error.h"
#include "runtime/random.h"

namespace ortrain::cuda {
namespace {

std::filesystem::path cache_folder() {
  using std::filesystem::path;
  if (const char* own = std::getenv("ORTRAIN_CACHE")) return own;
  if (const char* caches = std::getenv("XDG_CACHE_HOME")) return path(caches) / "ortrain";
  const char* home = std::getenv("HOME");
  return path(home == nullptr ? "." : home) / ".cache" / "ortrain";
}

// A file for each key, holding the key and the order, so that processes that tune together lose nothing.
std::filesystem::path file_of(const std::string& key) {
  uint64_t hash = 0;
  for (const char letter : key) hash = subkey(hash, static_cast<unsigned char>(letter));
  return cache_folder() / "cudnn-engines-v1" / text("{:016x}", hash);
}

}  // namespace

std::vector<int> cached_ranking(const std::string& key, size_t count) {
  std::ifstream file(file_of(key));
  std::string stored_key;
  if (!std::getline(file, stored_key) || stored_key != key) return {};
  std::vector<int> order{std::istream_iterator<int>(file), std::istream_iterator<int>()};
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  return std::ranges::is_permutation(order, all) ? order : std::vector<int>{};
}

void cache_ranking(const std::string& key, const std::vector<int>& order) {
  std::string content = key + "\n";
  for (const int i : order) content += text("{} ", i);
  const std::filesystem::path path = file_of(key);
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  try {
    write_file(path, content);
  } catch (const Error&) {
    return;
  }
}

}  // namespace ortrain::cuda
