#pragma once

#include <optional>
#include <string>

#include "library/byte_shard.h"
#include "runtime/zero/dispatch/managed_storage.h"
#include "runtime/zero/rounds/rounds.h"

namespace shardrun::library {

// Note [Shards before an engine]
// Under Python's zero.Init, a parameter's storage is sharded as soon as a module registers it. It is sharded
// as bytes, so it may have any type, strides and views. An operator gathers it and then evicts it again, as
// in Note [Demand paging]. An engine later takes the values, one parameter at a time.
//
// An engine starts from rank 0's values, so the shards hold what rank 0's program alone would compute. Every
// rank runs an operator that writes, with its own random numbers, and rank 0's result is kept. The result of
// another rank counts only if it is the modifier of a GatheredParameters scope, or the lowest that still has
// the tensor.

/// Takes over one storage. It does not keep that storage alive, and must outlive it.
class InitStorage final : public zero::ManagedStorage {
 public:
  /// Null unless this class has the tensor's storage.
  static InitStorage* of(const at::Tensor& tensor);

  /// Every rank calls it in the same round. `index` stands for the storage in later rounds.
  InitStorage(const c10::Storage& storage, std::string label, zero::Rounds::Participant& rounds, int index);
  InitStorage(const InitStorage&) = delete;
  InitStorage& operator=(const InitStorage&) = delete;
  ~InitStorage() = default;

  void pin(Use use) override;
  void unpin() noexcept override;
  bool begin_write() override;
  void end_write(bool succeeded) override;
  void publish() override;
  bool evictable() const override { return holds_ == 0 && !exposed_; }
  void expose() override;
  zero::DirectAccess* direct_access(const at::Tensor& /*tensor*/) override { return nullptr; }

  /// Between these, the values stay whole on this rank. Holds nest.
  void hold();
  void release(bool keep_changes, std::optional<int> modifier_rank);
  bool held() const { return holds_ > 0; }

  /// The values of a tensor on this storage, as an ordinary tensor. It is for reading.
  at::Tensor values_of(const at::Tensor& tensor);

  int index() const { return index_; }
  /// Whether this rank has no tensor on the storage any more. Other ranks may still need its shard.
  bool unused() const { return storage_.expired(); }

  /// Every rank calls these, in the round that serves a gather or a write.
  void serve_gather();
  void serve_write();

 private:
  /// Why this rank's copy should replace the shards, from the strongest reason to none.
  enum class Claim { kModifier, kWriter, kNone };

  void make_whole();
  void evict_if_idle() noexcept;
  void point_storage() noexcept;
  std::string access_message() const;

  const c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  const c10::Device device_;
  const std::string label_;
  zero::Rounds::Participant& rounds_;
  const int index_;
  ByteShard shard_;

  /// The bytes while they are gathered, and where they go while this rank waits for that.
  at::Tensor whole_;
  at::Tensor incoming_;
  int pins_ = 0;
  int holds_ = 0;
  bool exposed_ = false;
  bool writing_ = false;
  Claim claim_ = Claim::kNone;
};

}  // namespace shardrun::library
