// A cache of what C++ has asked Python.
#pragma once

#include <map>
#include <mutex>

namespace torchops {

// Answers that Python gives once, and any thread may then look up. The lock is never held while
// Python runs, so two threads may both ask. The first answer is kept.
template <class Key, class Value>
class Memo {
 public:
  template <class Ask>
  const Value& get(const Key& key, const Ask& ask) {
    std::unique_lock lock(mutex_);
    if (const auto found = answers_.find(key); found != answers_.end()) return found->second;
    lock.unlock();
    Value answer = ask();
    lock.lock();
    return answers_.emplace(key, std::move(answer)).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<Key, Value> answers_;
};

}  // namespace torchops
