// A machine with several GPUs, made of host code: the CUDA, cuDNN, cuBLAS and NCCL calls that the back end makes, and
// its kernels' own source. Work is done at once, in the order of issue; but every access to memory is checked against
// what the streams and events really promise. A breach of a library's contract makes the call fail, with a message
// that begins "stand-in:". Passing here is not the same as having run on a GPU.
#pragma once

#include <cstdint>
#include <string>

namespace ortrain::stand_in {

struct Settings {
  int gpus = 3;
  std::string like = "h100";  // One of the described GPUs.
  int64_t memory_bytes = int64_t{4} << 30;
  int driver_version = 0;  // That of the headers, unless set; negative for no driver.
  bool peer_access = true;
  bool direct_copies_are_damaged = false;
  bool all_copies_between_gpus_are_damaged = false;
  bool connecting_hangs = false;
  bool collectives_hang = false;
  bool collectives_report_errors = false;
};

struct Counts {
  int64_t launches = 0;  // Kernels, convolutions and matrix products.
  int64_t allocations = 0;
  int64_t host_waits = 0;
  int64_t nccl_calls = 0;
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
