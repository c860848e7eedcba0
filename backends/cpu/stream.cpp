#include "backends/cpu/stream.h"

#include <cstring>
#include <utility>

#include "runtime/units.h"

namespace ortrain::cpu {

void PendingFailure::keep(std::exception_ptr failure) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = std::move(failure);
}

void PendingFailure::rethrow() {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void CpuEvent::synchronize() {
  if (latest_.valid()) latest_.wait();
  failure_->rethrow();
}

bool CpuEvent::is_reached() const {
  return !latest_.valid() || latest_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

double CpuEvent::seconds_since(const Event& earlier) const {
  return std::chrono::duration<double>(latest_.get() - dynamic_cast<const CpuEvent&>(earlier).latest_.get()).count();
}

CpuStream::CpuStream(int threads, std::shared_ptr<PendingFailure> failure)
    : failure_(std::move(failure)), team_(threads), thread_([this] { serve(); }) {}

CpuStream::~CpuStream() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  queued_.notify_one();
  thread_.join();
}

void CpuStream::record(Event& event) {
  auto reached = std::make_shared<std::promise<CpuEvent::Time>>();
  dynamic_cast<CpuEvent&>(event).latest_ = reached->get_future().share();
  call([reached] { reached->set_value(std::chrono::steady_clock::now()); });
}

void CpuStream::wait(const Event& event) {
  const auto& latest = dynamic_cast<const CpuEvent&>(event).latest_;
  if (latest.valid()) call([latest] { latest.wait(); });
}

void CpuStream::copy(void* target, int /*target_device*/, const void* source, int /*source_device*/, int64_t bytes) {
  call([=, this] {
    team_.run_ranges(bytes, kMiB, [&](Range part) {
      std::memcpy(static_cast<std::byte*>(target) + part.begin, static_cast<const std::byte*>(source) + part.begin,
                  part.size());
    });
  });
}

void CpuStream::call(std::function<void()> function) {
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(function));
  }
  queued_.notify_one();
}

void CpuStream::synchronize() {
  CpuEvent end(failure_);
  record(end);
  end.synchronize();
}

void CpuStream::serve() {
  for (;;) {
    std::unique_lock lock(mutex_);
    queued_.wait(lock, [this] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    try {
      work();
    } catch (...) {
      failure_->keep(std::current_exception());
    }
  }
}

}  // namespace ortrain::cpu
