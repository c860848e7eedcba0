// Streams as threads, with events that behave as CUDA's do.
#pragma once

#include <chrono>
#include <deque>
#include <future>

#include "backends/cpu/team.h"
#include "runtime/backend.h"

namespace ortrain::cpu {

// The first exception of any of a back end's streams, which the next synchronisation throws. The streams carry on
// meanwhile, so nothing that waits for them is left hanging.
class PendingFailure {
 public:
  void keep(std::exception_ptr failure);
  void rethrow();

 private:
  std::mutex mutex_;
  std::exception_ptr failure_;
};

class CpuEvent final : public Event {
 public:
  explicit CpuEvent(std::shared_ptr<PendingFailure> failure) : failure_(std::move(failure)) {}

  void synchronize() override;
  bool is_reached() const override;
  double seconds_since(const Event& earlier) const override;

 private:
  friend class CpuStream;
  using Time = std::chrono::steady_clock::time_point;

  std::shared_ptr<PendingFailure> failure_;
  std::shared_future<Time> latest_;
};

class CpuStream final : public Stream {
 public:
  CpuStream(int threads, std::shared_ptr<PendingFailure> failure);
  // Finishes the work that is queued.
  ~CpuStream() override;

  void record(Event& event) override;
  void wait(const Event& event) override;
  void copy(void* target, int target_device, const void* source, int source_device, int64_t bytes) override;
  void call(std::function<void()> function) override;
  void synchronize() override;

  // For queued work only.
  Team& team() { return team_; }

 private:
  void serve();

  std::shared_ptr<PendingFailure> failure_;
  Team team_;
  std::mutex mutex_;
  std::condition_variable queued_;
  std::deque<std::function<void()>> queue_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace ortrain::cpu
