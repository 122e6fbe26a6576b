#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "runtime/zero/state/changes.h"
#include "runtime/zero/state/context.h"
#include "runtime/zero/weights/weights.h"

namespace shardrun::zero {

// Note [Writes to parameters]
// The user's code may change a parameter: with an in-place operator, inside GatheredParameters, or by giving
// it another storage. That changes only this rank's copy, which the next gather or update would overwrite.
// So the copy is compared with what it held before, and the elements that differ are posted as a write (see
// Note [Rounds]). Every rank then applies them to the part of the masters that it owns.

/// Takes over one parameter's storage for as long as the engine lives. The interceptor calls the methods of
/// ManagedStorage, the Weights call point_to(), and the engine calls the others.
class ParameterStorage final : public ManagedStorage {
 public:
  /// `weights` is set later, since the Weights need the storages first.
  ParameterStorage(Context& context, int index, const std::unique_ptr<Weights>& weights, DirectAccess& access,
                   std::function<at::Tensor()> gather_master);
  ParameterStorage(const ParameterStorage&) = delete;
  ParameterStorage& operator=(const ParameterStorage&) = delete;
  /// Leaves the parameter without values, unless it was handed over.
  ~ParameterStorage();

  void pin(Use use) override;
  void unpin() noexcept override;
  bool begin_write() override;
  void end_write(bool succeeded) override;
  void publish() override;
  bool tracks_pointers() const override { return true; }
  void publish_whole() override;
  bool has_master() const override { return anchor_.element_size() == 2 && !before_.defined(); }
  at::Tensor read_master() override;
  void write_master(const at::Tensor& before, const at::Tensor& after, bool copied) override;
  bool evictable() const override { return holds_ == 0 && weights_->on_demand(); }
  void expose() override { exposed_ = exposed_ || holds_ > 0; }
  DirectAccess* direct_access(const at::Tensor& tensor) override;

  /// Points the storage at the parameter's values, or with null leaves it empty.
  void point_to(void* data) noexcept;
  /// Makes the parameter an ordinary tensor again, which keeps `values` alive.
  void hand_over(const at::Tensor& values);
  /// Returns a flat copy of the values, which at stage 3 may take a gather.
  at::Tensor copy();

  /// Between these, the parameter has a copy to itself, which raw pointers may read and write. Holds nest.
  /// The changes that release() keeps wait for publish().
  void hold();
  void release(bool keep_changes);
  /// Throws if the parameter is held, since its copy would miss a change of the weights.
  void check_not_held() const;

  /// Whether the user has given the parameter another shape.
  bool reshaped() const { return parameter_.tensor.sizes() != anchor_.sizes(); }
  /// If the user has given the parameter another storage, puts this one back and publishes the new values.
  /// Unless `always`, it throws if somebody still has this storage, and so may mean to swap it back in.
  void reclaim(bool always);
  /// Returns the change that this rank has posted, if any, for the round that serves the write.
  Change take_change() { return std::exchange(change_, {}); }

 private:
  Change change_of_master(const at::Tensor& before, const at::Tensor& after, bool copied) const;
  std::string access_message() const;
  void set_storage(c10::DataPtr data) noexcept;

  Context& context_;
  const int index_;
  const Parameter& parameter_;
  const std::unique_ptr<Weights>& weights_;
  DirectAccess& access_;
  const std::function<at::Tensor()> gather_master_;
  /// The parameter as it was given, whatever the user has since done to it.
  const at::Tensor anchor_;
  void* data_ = nullptr;
  bool handed_over_ = false;

  /// The values from before the operator that is writing now.
  at::Tensor before_;
  Change change_;

  int holds_ = 0;
  at::Tensor held_;
  std::int64_t held_digest_ = 0;
  /// On the host: the master as operators have left it during the hold, and whether the last one copied.
  at::Tensor held_master_;
  bool held_master_copied_ = false;
  bool exposed_ = false;
};

}  // namespace shardrun::zero
