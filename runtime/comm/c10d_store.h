#pragma once

#include <string>
#include <vector>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "runtime/base/error.h"
#include "runtime/base/key_value_store.h"

namespace shardrun::comm {

/// Our store as PyTorch sees it. Unless it `keeps_deadlines`, a wait ends only with the generation.
class C10dStore final : public c10d::Store {
 public:
  C10dStore(KeyValueStore& store, std::string prefix, bool keeps_deadlines = false)
      : store_(store), prefix_(std::move(prefix)), keeps_deadlines_(keeps_deadlines) {}

  c10::intrusive_ptr<Store> clone() override {
    return c10::make_intrusive<C10dStore>(store_, prefix_, keeps_deadlines_);
  }

  void set(const std::string& key, const std::vector<std::uint8_t>& value) override {
    store_.set(prefix_ + key, {value.begin(), value.end()});
  }

  std::vector<std::uint8_t> get(const std::string& key) override {
    const std::string value = store_.get(prefix_ + key);
    return {value.begin(), value.end()};
  }

  std::int64_t add(const std::string& key, std::int64_t amount) override {
    return store_.add(prefix_ + key, amount);
  }
  bool deleteKey(const std::string& key) override { return store_.erase(prefix_ + key); }

  bool check(const std::vector<std::string>& keys) override {
    return std::ranges::all_of(
        keys, [&](const std::string& key) { return store_.try_get(prefix_ + key).has_value(); });
  }

  std::int64_t getNumKeys() override { throw Error("the rendezvous store cannot count its keys"); }

  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) store_.get(prefix_ + key);
  }

  void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds& timeout) override {
    if (!keeps_deadlines_ || timeout == kNoTimeout) return wait(keys);
    for (const std::string& key : keys) store_.poll(prefix_ + key, timeout);
  }

 private:
  KeyValueStore& store_;
  std::string prefix_;
  bool keeps_deadlines_;
};

}  // namespace shardrun::comm
