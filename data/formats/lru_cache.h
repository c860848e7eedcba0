// Keeps the values that were used last, up to a number of bytes.
#pragma once

#include <cstdint>
#include <list>
#include <map>

namespace ortrain::data {

// The newest value stays even if it alone is over the limit. Not for several threads at once.
template <typename Key, typename Value>
class LruCache {
 public:
  explicit LruCache(int64_t limit) : limit_(limit) {}

  int64_t bytes() const { return bytes_; }

  const Value* find(const Key& key) {
    const auto place = places_.find(key);
    if (place == places_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, place->second);
    return &entries_.front().value;
  }

  const Value& insert(const Key& key, Value value, int64_t bytes) {
    if (const Value* present = find(key)) return *present;
    for (bytes_ += bytes; bytes_ > limit_ && !entries_.empty(); entries_.pop_back()) {
      bytes_ -= entries_.back().bytes;
      places_.erase(entries_.back().key);
    }
    entries_.push_front({key, std::move(value), bytes});
    places_[key] = entries_.begin();
    return entries_.front().value;
  }

 private:
  struct Entry {
    Key key;
    Value value;
    int64_t bytes;
  };

  int64_t limit_;
  int64_t bytes_ = 0;
  std::list<Entry> entries_;
  std::map<Key, typename std::list<Entry>::iterator> places_;
};

}  // namespace ortrain::data
