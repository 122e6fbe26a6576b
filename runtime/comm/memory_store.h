#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "runtime/base/key_value_store.h"

namespace shardrun::comm {

/// A store for ranks that are threads of one process.
class MemoryStore : public KeyValueStore {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    values_[key] = value;
    changed_.notify_all();
  }

  std::string get(const std::string& key) override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return values_.contains(key); });
    return values_[key];
  }

  std::optional<std::string> try_get(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    return values_.contains(key) ? std::optional(values_[key]) : std::nullopt;
  }

  std::int64_t add(const std::string& key, std::int64_t amount) override {
    const std::lock_guard lock(mutex_);
    const std::int64_t sum = amount + (values_.contains(key) ? std::stoll(values_[key]) : 0);
    values_[key] = std::to_string(sum);
    changed_.notify_all();
    return sum;
  }

  bool erase(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    return values_.erase(key) > 0;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> values_;
};

}  // namespace shardrun::comm
