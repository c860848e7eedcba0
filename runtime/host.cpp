#include "runtime/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "runtime/shape.h"

namespace ortrain {
namespace {

using std::filesystem::path;

// The numbers that a file starts with: none if it is missing or says "max".
std::vector<int64_t> numbers_in(const path& file) {
  std::vector<int64_t> numbers;
  std::ifstream stream(file);
  for (int64_t number = 0; stream >> number;) numbers.push_back(number);
  return numbers;
}

void apply_limits(const path& group, Host& host) {
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    for (int64_t limit : numbers_in(group / name)) host.memory_bytes = std::min(host.memory_bytes, limit);
  }
  std::vector<int64_t> quota;  // And its period.
  for (const char* name : {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
    for (int64_t number : numbers_in(group / name)) quota.push_back(number);
  }
  if (quota.size() == 2 && quota[0] > 0 && quota[1] > 0) {
    host.cores = std::min<int64_t>(host.cores, ceil_div(quota[0], quota[1]));
  }
}

// Lines are "id:controllers:/path", with no controllers in version 2. Every ancestor's limit holds too.
void apply_control_groups(const path& root, Host& host) {
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, name;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, name);) {
    path group = root / "sys/fs/cgroup" / controllers;
    apply_limits(group, host);
    for (const path& step : path(name).relative_path()) apply_limits(group /= step, host);
  }
}

std::string processor_model(const path& root) {
  std::ifstream info(root / "proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

int allowed_cores() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) return CPU_COUNT(&mask);
  return std::max<int>(1, std::thread::hardware_concurrency());
}

}  // namespace

Host inspect_host(const path& root) {
  Host host{processor_model(root), allowed_cores(), sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)};
  apply_control_groups(root, host);
  return host;
}

}  // namespace ortrain
