#pragma once

#include <functional>
#include <span>
#include <vector>

#include "runtime/config/engine_config.h"
#include "runtime/optim/update.h"
#include "runtime/zero/state/sharded_muon.h"
#include "runtime/zero/state/state_arrays.h"

namespace shardrun::zero {

/// Updates the share of the state that this rank owns. It goes chunk by chunk and reads ahead, so the state
/// may be offloaded to host memory or to disk.
class ShardedOptimizer {
 public:
  ShardedOptimizer(Context& context, const config::EngineConfig& config, const StateArrays& arrays);

  /// `counts` gives each parameter's updates, this one included, or 0 to leave it alone. Every rank
  /// calls it.
  void update(std::span<const config::OptimizerConfig> groups, std::span<const std::int64_t> counts,
              float gradient_scale);

 private:
  enum class Access { kRead, kUpdate };
  using Visit = std::function<void(const Chunk&, const optim::Segment&)>;

  void walk(std::span<const std::int64_t> counts, Access access, const Visit& visit);
  void prefetch(const Chunk& chunk);
  /// Sums `width` doubles per parameter over the whole of that parameter.
  std::vector<double> sum_by_parameter(
      std::span<const std::int64_t> counts, std::int64_t width,
      const std::function<void(int parameter, const optim::Segment&, const at::Tensor& sums)>& add);

  Context& context_;
  const StateArrays& arrays_;
  /// Where the update runs.
  c10::Device device_;
  /// All but those of Muon's matrices.
  std::vector<Chunk> chunks_;
  ShardedMuon muon_;
};

}  // namespace shardrun::zero
