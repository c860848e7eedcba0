// Ends the process when a call to CUDA or NCCL does not return. NCCL's kernels wait for ever for a peer that has died,
// and a broken link can swallow a copy. Whichever call then waits for the GPU is stuck, so nothing can be thrown.
#pragma once

#include <chrono>
#include <list>
#include <mutex>
#include <string>
#include <thread>

namespace ortrain::cuda {

// Its thread calls no CUDA, which could block it too.
class Alarm {
  using Clock = std::chrono::steady_clock;

  struct Entry {
    const std::string& gpu;
    const char* what;  // Null for host code.
    Clock::time_point since;
  };

 public:
  using Seconds = std::chrono::duration<double>;

  // The limit is ORTRAIN_GPU_TIMEOUT seconds, or ten minutes.
  Alarm();

  // Lives as long as something that may hang. Without `what`, as long as host code in a stream: waiting for that, and
  // for whatever follows it, is no hang.
  class Armed {
   public:
    Armed(Alarm& alarm, const std::string& gpu, const char* what);
    ~Armed();
    Armed(const Armed&) = delete;
    Armed& operator=(const Armed&) = delete;

   private:
    Alarm& alarm_;
    std::list<Entry>::iterator entry_;
  };

  Seconds longest_wait() const;

 private:
  // Null if nothing waits, or if host code runs.
  const Entry* oldest() const;
  Seconds age_of(const Entry* entry) const;

  Seconds limit_;
  mutable std::mutex mutex_;
  std::list<Entry> entries_;
  Clock::time_point last_host_code_;
  std::jthread thread_;
};

[[noreturn]] void end_process(const std::string& message);

// Sleeps for a tenth of a second. False once the thread should end.
bool nap(const std::stop_token& stop);

}  // namespace ortrain::cuda
