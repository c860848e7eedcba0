// A machine with several GPUs, made of host code: the CUDA, cuDNN, cuBLAS and NCCL calls that the back end makes, and
// its kernels' own source. Work is done at once, in the order of issue; but every access to memory is checked against
// what the streams and events really promise. A breach of a library's contract makes the call fail, with a message
// that begins "stand-in:". Passing here is not the same as having run on a GPU.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <thread>

namespace ortrain::stand_in {

struct Settings {
  int gpus = 3;
  std::string like = "h100";  // One of the described GPUs.
  int64_t memory_bytes = int64_t{4} << 30;
  int driver_version = 0;  // That of the headers, unless set; negative for no driver.
  int nccl_version = 0;    // Likewise.
  size_t cudnn_version = 0;
  bool peer_access = true;
  bool direct_copies_are_damaged = false;
  bool all_copies_between_gpus_are_damaged = false;
  bool copies_between_gpus_hang = false;
  bool captures = true;
  bool graphs_lose_a_launch = false;
  // These give wrong results, but only where they have much to do.
  std::set<int64_t> wrong_engines;
  bool large_grids_lose_blocks = false;
  bool sums_are_damaged = false;
  bool connecting_hangs = false;
  bool collectives_hang = false;
  bool collectives_report_errors = false;
};

struct Counts {
  int64_t launches = 0;  // Kernels, convolutions and matrix products.
  int64_t allocations = 0;
  int64_t host_waits = 0;
  int64_t nccl_calls = 0;
  int64_t replays = 0;
  // By GPU: all calls that enqueue something, and the thread that made the last collective call.
  std::map<int, int64_t> host_calls;
  std::map<int, std::thread::id> last_caller;
};

// Changes the machine until the object is gone.
class ScopedSettings {
 public:
  explicit ScopedSettings(const Settings& settings);
  ~ScopedSettings();
  ScopedSettings(const ScopedSettings&) = delete;
  ScopedSettings& operator=(const ScopedSettings&) = delete;
};

// Since the program began.
Counts counts();

}  // namespace ortrain::stand_in
