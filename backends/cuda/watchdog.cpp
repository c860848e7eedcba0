#include "backends/cuda/watchdog.h"

#include <cstdio>
#include <cstdlib>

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

[[noreturn]] void end_process(const std::string& message) {
  std::fputs(text("\nortrain: {} Earlier checkpoints are intact: go on with --resume.\n", message).c_str(), stderr);
  std::_Exit(1);
}

[[noreturn]] void end_hung(const std::string& what, double seconds) {
  end_process(
      text("{} has not ended after {} s. Another GPU or process has died or hangs; NCCL_DEBUG=WARN tells more, "
           "and {} sets the limit.",
           what, seconds, kLimitVariable));
}

// False once the thread should end.
template <typename Lock>
bool nap(Lock& lock, const std::stop_token& stop) {
  return !std::condition_variable_any().wait_for(lock, stop, std::chrono::milliseconds(100),
                                                 [&] { return stop.stop_requested(); });
}

}  // namespace

HostAlarm::HostAlarm()
    : limit_(limit_seconds()), thread_([this](const std::stop_token& stop) {
        std::mutex unshared;
        for (std::unique_lock lock(unshared); nap(lock, stop);) {
          const char* what = what_;
          if (what != nullptr && std::chrono::steady_clock::now() - since_.load() > limit_)
            end_hung(what, limit_.count());
        }
      }) {}

HostAlarm::Armed::Armed(HostAlarm& alarm, const char* what) : alarm_(alarm) {
  alarm.since_ = std::chrono::steady_clock::now();
  alarm.what_ = what;
}

Watchdog::Watchdog(std::shared_ptr<Devices> devices)
    : devices_(std::move(devices)),
      limit_(limit_seconds()),
      lookouts_(devices_->gpus.size()),
      thread_([this](const std::stop_token& stop) { patrol(stop); }) {}

Watchdog::Watch Watchdog::take_spare(int device) {
  {
    const std::lock_guard lock(mutex_);
    if (std::vector<Watch>& spare = lookouts_[device].spare; !spare.empty()) {
      Watch watch = std::move(spare.back());
      spare.pop_back();
      return watch;
    }
  }
  return {.begun = std::make_unique<CudaEvent>(devices_, device, false),
          .ended = std::make_unique<CudaEvent>(devices_, device, false)};
}

void Watchdog::watch(const char* what, const std::vector<CudaStream*>& streams, const std::function<void()>& enqueue,
                     const std::function<std::string()>& fault) {
  std::vector<Watch> watches;
  for (CudaStream* stream : streams) {
    Watch& watch = watches.emplace_back(take_spare(stream->device()));
    watch.what = what;
    watch.fault = fault;
    watch.since.reset();
    stream->record(*watch.begun);
  }
  enqueue();
  for (size_t i = 0; i < streams.size(); ++i) {
    streams[i]->record(*watches[i].ended);
    const std::lock_guard lock(mutex_);
    lookouts_[streams[i]->device()].pending.push_back(std::move(watches[i]));
  }
}

void Watchdog::inspect(int device, Watch& watch) const {
  if (!watch.begun->is_reached()) return;
  const std::string& name = devices_->gpus[device].name;
  if (const std::string fault = watch.fault(); !fault.empty()) {
    end_process(text("{}: {} has failed: {}.", name, watch.what, fault));
  }
  if (!watch.since) watch.since = Clock::now();
  if (Clock::now() - *watch.since > limit_) end_hung(text("{}: {}", name, watch.what), limit_.count());
}

void Watchdog::patrol(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  try {
    while (nap(lock, stop)) {
      for (int device = 0; device < std::ssize(lookouts_); ++device) {
        auto& [pending, spare] = lookouts_[device];
        for (; !pending.empty() && pending.front().ended->is_reached(); pending.pop_front()) {
          spare.push_back(std::move(pending.front()));
        }
        if (!pending.empty()) inspect(device, pending.front());
      }
    }
  } catch (const Error& error) {
    // One GPU has failed for good, and the others would wait for it.
    end_process(error.what());
  }
}

}  // namespace ortrain::cuda
