#pragma once

#include <map>
#include <mutex>

#include "runtime/offload/state_array.h"
#include "runtime/zero/state/context.h"

namespace shardrun::zero {

/// Gradient sums in host memory that exist only while they are in use. Each unit's shard is an ordinary
/// tensor, so the first backward pass of a step fills the memory that its activations have just left. No
/// range may cross the end of a unit.
class UnitSums final : public offload::StateArray {
 public:
  explicit UnitSums(const Context& context);

  c10::Device device() const override { return c10::kCPU; }
  void prefetch(offload::Range /*range*/) override {}
  at::Tensor load(offload::Range range) override { return part(range, /*overwritten=*/false); }
  at::Tensor blank(offload::Range range) override { return part(range, /*overwritten=*/true); }
  void store(offload::Range range, const at::Tensor& values) override;
  void discard(offload::Range range) override;

 private:
  struct Shard {
    offload::Range range;
    /// Undefined while it is all zeros.
    at::Tensor values;
  };

  Shard& shard_with(offload::Range range);
  at::Tensor part(offload::Range range, bool overwritten);

  std::mutex mutex_;
  /// By where each begins.
  std::map<std::int64_t, Shard> shards_;
};

}  // namespace shardrun::zero
