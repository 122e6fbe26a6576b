#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <thread>

#include "runtime/base/error.h"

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

  /// As get(), but calls `check` every few milliseconds, which gives up by throwing.
  std::string poll(const std::string& key, const std::function<void()>& check) {
    using namespace std::chrono_literals;
    for (auto pause = 100us;; pause = std::min<decltype(pause)>(2 * pause, 20ms)) {
      if (auto value = try_get(key)) return std::move(*value);
      check();
      std::this_thread::sleep_for(pause);
    }
  }

  /// As get(), but throws PeerError after `timeout`.
  std::string poll(const std::string& key, std::chrono::duration<double> timeout) {
    return poll(key, [&, deadline = std::chrono::steady_clock::now() + timeout] {
      if (std::chrono::steady_clock::now() > deadline)
        throw PeerError("no rank gave {} to the store within {:g} s", key, timeout.count());
    });
  }
};

}  // namespace shardrun
