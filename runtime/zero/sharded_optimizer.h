#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/base/state.h"
#include "runtime/config/engine_config.h"
#include "runtime/offload/state_array.h"
#include "runtime/optim/update.h"
#include "runtime/zero/context.h"

namespace shardrun::zero {

/// Arrays laid out as the owned share.
struct OptimizerArrays {
  offload::StateArray* master = nullptr;
  std::vector<offload::StateArray*> moments;
  offload::StateArray* gradient = nullptr;
  /// Optional: gets the masters in the compute type.
  offload::StateArray* compute = nullptr;
};

/// Walks this rank's state chunk by chunk, reading ahead, wherever it lives.
class ShardedOptimizer {
 public:
  /// The grain of the walk when state is offloaded, which bounds its buffers.
  static constexpr std::int64_t kChunkNumel = 1 << 20;

  ShardedOptimizer(Context& context, const config::EngineConfig& config, OptimizerArrays arrays);

  /// `counts` gives each parameter's updates, this one included, or 0 to leave it alone. Every rank
  /// calls it.
  void update(std::span<const config::OptimizerConfig> groups, std::span<const std::int64_t> counts,
              float gradient_scale);

  void load(const StateReader& read, bool with_moments, const Progress& progress);

  /// By parameter: its gradient's sum of squares, for those with a count. Every rank calls it.
  std::vector<double> gradient_squares(std::span<const std::int64_t> counts);

  const std::vector<std::string>& moment_names() const { return moment_names_; }
  offload::StateArray& array(const std::string& slot) const;

 private:
  enum class Access { kRead, kUpdate };
  using Visit = std::function<void(const Chunk&, const optim::Segment&)>;

  void walk(std::span<const std::int64_t> counts, Access access, const Visit& visit);
  void prefetch(const Chunk& chunk);
  /// Sums `width` doubles per parameter over the whole of that parameter.
  std::vector<double> sum_by_parameter(
      std::span<const std::int64_t> counts, std::int64_t width,
      const std::function<void(int parameter, const optim::Segment&, const at::Tensor& sums)>& add);
  at::Tensor read_chunk(const StateReader& read, const std::string& slot, const Chunk& chunk);

  Context& context_;
  OptimizerArrays arrays_;
  std::vector<std::string> moment_names_;
  /// Where the update runs.
  c10::Device device_;
  std::vector<Chunk> chunks_;
};

}  // namespace shardrun::zero
