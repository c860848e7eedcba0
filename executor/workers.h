// A pool of threads.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <thread>
#include <vector>

namespace ortrain {

// Tasks begin in the order of their posting. Threads start when they are first needed.
class Workers {
 public:
  explicit Workers(int size) : size_(size) {}

  int size() const { return size_; }
  std::future<void> post(std::function<void()> task);

 private:
  void serve(const std::stop_token& stop);

  int size_;
  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<std::packaged_task<void()>> tasks_;
  std::vector<std::jthread> threads_;  // Last, so that they end before what they use.
};

}  // namespace ortrain
