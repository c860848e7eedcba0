#include "backends/cuda/alarm.h"

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>

#include "runtime/error.h"

namespace ortrain::cuda {
namespace {

constexpr const char* kLimitVariable = "ORTRAIN_GPU_TIMEOUT";

double limit_seconds() {
  const char* given = std::getenv(kLimitVariable);
  if (given == nullptr) return 600;
  char* end = nullptr;
  const double seconds = std::strtod(given, &end);
  if (*end != '\0' || !(seconds > 0)) fail("{} is '{}'. Give a positive number of seconds.", kLimitVariable, given);
  return seconds;
}

}  // namespace

void end_process(const std::string& message) {
  std::fputs(text("\nortrain: {} Earlier checkpoints are intact: go on with --resume.\n", message).c_str(), stderr);
  std::_Exit(1);
}

bool nap(const std::stop_token& stop) {
  std::mutex unshared;
  std::unique_lock lock(unshared);
  return !std::condition_variable_any().wait_for(lock, stop, std::chrono::milliseconds(100),
                                                 [&] { return stop.stop_requested(); });
}

Alarm::Alarm()
    : limit_(limit_seconds()), thread_([this](const std::stop_token& stop) {
        while (nap(stop)) {
          const std::lock_guard lock(mutex_);
          const Entry* entry = oldest();
          if (age_of(entry) <= limit_) continue;
          end_process(
              text("{}: {} has not ended after {} s. Another GPU or process has died or hangs, or the links between "
                   "GPUs are at fault. ORTRAIN_GPU_PEERS=0 avoids those, NCCL_DEBUG=WARN tells more, and {} sets the "
                   "limit.",
                   entry->gpu, entry->what, limit_.count(), kLimitVariable));
        }
      }) {}

const Alarm::Entry* Alarm::oldest() const {
  const bool host_code_runs = std::ranges::count(entries_, nullptr, &Entry::what) > 0;
  return entries_.empty() || host_code_runs ? nullptr : &entries_.front();
}

Alarm::Seconds Alarm::age_of(const Entry* entry) const {
  return entry == nullptr ? Seconds(0) : Clock::now() - std::max(entry->since, last_host_code_);
}

Alarm::Seconds Alarm::longest_wait() const {
  const std::lock_guard lock(mutex_);
  return age_of(oldest());
}

Alarm::Armed::Armed(Alarm& alarm, const std::string& gpu, const char* what) : alarm_(alarm) {
  const std::lock_guard lock(alarm.mutex_);
  entry_ = alarm.entries_.insert(alarm.entries_.end(), {gpu, what, Clock::now()});
}

Alarm::Armed::~Armed() {
  const std::lock_guard lock(alarm_.mutex_);
  if (entry_->what == nullptr) alarm_.last_host_code_ = Clock::now();
  alarm_.entries_.erase(entry_);
}

}  // namespace ortrain::cuda
