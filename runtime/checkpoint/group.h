#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/key_value_store.h"

namespace shardrun::checkpoint {

/// The ranks that work on a checkpoint together. Every rank makes the same calls in the same order,
/// from one thread, and each call blocks for the others.
class Group {
 public:
  /// Adds up the ranks' values, in place.
  using Sum = std::function<void(std::span<std::int64_t>)>;

  /// One process on its own; it has no store.
  Group();
  Group(int rank, int world_size, KeyValueStore& store, Sum sum);

  int rank() const { return rank_; }
  int world_size() const { return world_size_; }
  KeyValueStore& store() const { return *store_; }
  /// Random, and the same on all ranks. Unfinished work goes under names that contain it, so a stray
  /// process of an earlier generation cannot write into ours.
  const std::string& token() const { return token_; }

  std::int64_t sum(std::int64_t value);
  bool any(bool condition) { return sum(condition ? 1 : 0) > 0; }
  /// The text of the lowest rank that has one.
  std::optional<std::string> first(const std::optional<std::string>& text);

  /// Every rank's text, on rank 0; nothing elsewhere.
  std::vector<std::string> gather(const std::string& text);
  /// Numbers the group's saves from 1, which keeps their keys in the store apart. It does not block.
  std::int64_t next_save() const { return ++saves_; }

  /// Runs `work` here, and throws on every rank if it threw on any: the exception itself where it did,
  /// and elsewhere the same InputError or else a PeerError.
  void on_all(const std::function<void()>& work);
  void on_rank_zero(const std::function<void()>& work);

 private:
  /// Returns which ranks have put a text in the store, once all have.
  std::vector<std::int64_t> exchange(const std::optional<std::string>& text);
  std::string key(std::int64_t rank) const;

  int rank_ = 0;
  int world_size_ = 1;
  KeyValueStore* store_ = nullptr;
  Sum sum_;
  std::int64_t exchanges_ = 0;
  mutable std::int64_t saves_ = 0;
  /// This rank's key in the last exchange, if it set one.
  std::string last_key_;
  std::string token_;
};

}  // namespace shardrun::checkpoint
