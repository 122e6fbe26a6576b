#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

namespace shardrun::launcher {

struct StoreRequest {
  enum class Operation { kTryGet, kGet, kSet, kAdd, kErase };

  int generation = 0;
  Operation operation = Operation::kTryGet;
  std::string key;
  std::string value;
  std::int64_t amount = 0;
};

struct StoreReply {
  enum class Code { kOk, kWrongGeneration, kOverLimit, kInvalid };

  Code code = Code::kOk;
  /// Unset if the key did not exist.
  std::optional<std::string> value;
  std::string problem;
};

struct StoreLimits {
  std::size_t key_bytes = 4 << 10;
  std::size_t value_bytes = 16 << 20;
  std::size_t total_bytes = 256 << 20;
  std::size_t waiters = 1 << 16;
};

/// The rendezvous store. A waiting call costs a callback, not a thread.
class Store {
 public:
  using Answer = std::function<void(const StoreReply&)>;

  explicit Store(StoreLimits limits = {}) : limits_(limits) {}

  /// Calls `answer` exactly once: now, or for a kGet of a missing key, when it is set or the generation ends.
  void access(const StoreRequest& request, Answer answer);

  /// Forgets everything, and from now on serves only `generation`, or nobody.
  void reset(std::optional<int> generation);

 private:
  StoreReply apply(const StoreRequest& request);
  StoreReply set(const std::string& key, const std::string& value);
  StoreReply add(const std::string& key, std::int64_t amount);
  std::optional<std::string> find(const std::string& key) const;
  std::size_t bytes_held_by(const std::string& key) const;

  StoreLimits limits_;
  std::optional<int> generation_;
  std::map<std::string, std::string> values_;
  std::size_t bytes_ = 0;
  std::multimap<std::string, Answer> waiters_;
};

}  // namespace shardrun::launcher
