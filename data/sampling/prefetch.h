// Makes the next few values on another thread while the present one is in use.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <future>

namespace ortrain::data {

template <typename Value>
class Prefetcher {
 public:
  // Gives make(begin) up to make(end - 1), of which `depth` may be under way at once.
  Prefetcher(std::function<Value(int64_t)> make, int64_t begin, int64_t end, size_t depth = 2)
      : make_(std::move(make)), next_(begin), end_(end), depth_(depth) {
    refill();
  }
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  bool done() const { return waiting_.empty(); }

  // Throws what making this value threw.
  Value next() {
    std::future<Value> first = std::move(waiting_.front());
    waiting_.pop_front();
    first.wait();
    refill();
    return first.get();
  }

 private:
  void refill() {
    while (waiting_.size() < depth_ && next_ < end_) {
      waiting_.push_back(std::async(std::launch::async, std::cref(make_), next_++));
    }
  }

  std::function<Value(int64_t)> make_;
  int64_t next_;
  int64_t end_;
  size_t depth_;
  std::deque<std::future<Value>> waiting_;  // Last, so that its threads end before what they use.
};

}  // namespace ortrain::data
