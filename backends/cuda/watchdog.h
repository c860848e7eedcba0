// Ends the process when a collective hangs. NCCL's kernels wait for ever for a peer that has died, and the thread that
// issues work may be stuck behind them inside CUDA, so nothing can be thrown.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <optional>
#include <thread>

#include "backends/cuda/stream.h"

namespace ortrain::cuda {

// For calls that block the host, as NCCL's do while they connect. Its thread calls no CUDA, which could block it too.
class HostAlarm {
 public:
  HostAlarm();

  // Ends the process if it lives for longer than the limit.
  class Armed {
   public:
    Armed(HostAlarm& alarm, const char* what);
    ~Armed() { alarm_.what_ = nullptr; }
    Armed(const Armed&) = delete;
    Armed& operator=(const Armed&) = delete;

   private:
    HostAlarm& alarm_;
  };

 private:
  std::chrono::duration<double> limit_;
  std::atomic<std::chrono::steady_clock::time_point> since_;
  std::atomic<const char*> what_ = nullptr;
  std::jthread thread_;
};

class Watchdog {
 public:
  // The limit is ORTRAIN_GPU_TIMEOUT seconds, or ten minutes.
  explicit Watchdog(std::shared_ptr<Devices> devices);

  // Watches what `enqueue` puts into the streams, from when each stream gets to it. `fault` is asked, from another
  // thread, while the work is under way, and gives a message if the work has failed.
  void watch(const char* what, const std::vector<CudaStream*>& streams, const std::function<void()>& enqueue,
             const std::function<std::string()>& fault);

 private:
  using Clock = std::chrono::steady_clock;

  struct Watch {
    const char* what = "";
    std::unique_ptr<CudaEvent> begun;
    std::unique_ptr<CudaEvent> ended;
    std::function<std::string()> fault;
    std::optional<Clock::time_point> since;
  };

  struct Lookout {
    std::deque<Watch> pending;
    std::vector<Watch> spare;  // Their events are used again.
  };

  Watch take_spare(int device);
  void patrol(const std::stop_token& stop);
  void inspect(int device, Watch& watch) const;

  std::shared_ptr<Devices> devices_;
  std::chrono::duration<double> limit_;
  std::mutex mutex_;
  std::vector<Lookout> lookouts_;  // By device.
  std::jthread thread_;
};

}  // namespace ortrain::cuda
