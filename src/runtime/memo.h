#pragma once

#include <map>
#include <mutex>

namespace onepass {

// Remembers a value for each key, for all threads. The value is made outside the lock, since a CUDA
// call can take long. So two threads may both make it, and then both get the first one's.
template <typename Key, typename Value>
class Memo {
 public:
  template <typename Make>
  Value get(const Key& key, Make make) {
    std::unique_lock lock(mutex_);
    if (const auto found = values_->find(key); found != values_->end()) return found->second;
    lock.unlock();
    const Value made = make();
    lock.lock();
    return values_->try_emplace(key, made).first->second;
  }

 private:
  std::mutex mutex_;
  // Never freed: a call may come from a static destructor.
  std::map<Key, Value>* values_ = new std::map<Key, Value>;
};

}  // namespace onepass
