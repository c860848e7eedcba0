#include "runtime/process_memory.h"

#include <malloc.h>
#include <unistd.h>

#include <fstream>

#include "runtime/units.h"

namespace ortrain {

int64_t resident_bytes() {
  malloc_trim(0);
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

int64_t peak_resident_bytes() {
  // getrusage() would also count what the parent held when it started this process.
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * kKiB;
}

}  // namespace ortrain
