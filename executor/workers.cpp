#include "executor/workers.h"

namespace ortrain {

std::future<void> Workers::post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  if (std::ssize(threads_) < size_) threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
  std::future<void> done = tasks_.emplace_back(std::move(task)).get_future();
  posted_.notify_one();
  return done;
}

void Workers::serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [this] { return !tasks_.empty(); })) {
    std::packaged_task<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
}

}  // namespace ortrain
