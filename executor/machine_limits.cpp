#include "executor/machine_limits.h"

#include <algorithm>
#include <cstdlib>

#include "runtime/host.h"

namespace ortrain {
namespace {

// A folder that is not there yet will be made on the disk of its nearest ancestor. Where no space can be found, the
// plan goes ahead, and making the spill file says what is wrong.
int64_t free_bytes(std::filesystem::path folder) {
  std::error_code error;
  for (folder = absolute(folder, error); !exists(folder, error) && folder.has_relative_path();)
    folder = folder.parent_path();
  if (!is_directory(folder, error)) return INT64_MAX;
  return static_cast<int64_t>(std::min<uintmax_t>(space(folder, error).available, INT64_MAX));
}

int64_t least_of_all_ranks(Backend& backend, int64_t own) {
  for (const std::string& other : backend.all_gather(std::to_string(own)))
    own = std::min<int64_t>(own, std::stoll(other));
  return own;
}

}  // namespace

std::filesystem::path spill_folder(const std::filesystem::path& given) {
  if (!given.empty()) return given;
  // Not /tmp, which is often memory.
  const char* temporary = std::getenv("TMPDIR");
  return temporary != nullptr && *temporary != '\0' ? temporary : "/var/tmp";
}

PlanOptions with_machine_limits(PlanOptions options, const std::filesystem::path& spill_directory, Backend& backend) {
  options.host_memory = least_of_all_ranks(backend, options.host_memory.value_or(inspect_host().memory_bytes / 2));
  options.disk = least_of_all_ranks(backend, options.disk.value_or(free_bytes(spill_folder(spill_directory))));
  return options;
}

}  // namespace ortrain
