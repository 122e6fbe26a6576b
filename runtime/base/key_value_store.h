#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace shardrun {

/// The rendezvous of one generation's ranks. Safe to call from any thread.
class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Blocks until the key exists. Throws PeerError when the generation ends first.
  virtual std::string get(const std::string& key) = 0;
  virtual std::optional<std::string> try_get(const std::string& key) = 0;
  /// Adds to a counter that starts at 0, stored as decimal text, and returns its new value.
  virtual std::int64_t add(const std::string& key, std::int64_t amount) = 0;
  /// Returns whether the key existed.
  virtual bool erase(const std::string& key) = 0;
};

}  // namespace shardrun
