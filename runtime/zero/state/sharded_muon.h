#pragma once

#include <span>
#include <vector>

#include "runtime/config/engine_config.h"
#include "runtime/zero/state/matrix_waves.h"
#include "runtime/zero/state/state_arrays.h"

namespace shardrun::zero {

// Note [Muon on shards]
// Muon orthogonalises whole matrices, but a rank has only pieces of their gradients, momenta and masters. So
// each matrix has an owner, and the ranks go through the matrices in waves of bounded size. In a wave:
//   1. Each rank advances the momentum of its pieces, and makes their directions in bf16.
//   2. An all-to-all brings each matrix's directions to its owner, which orthogonalises it on its device.
//   3. A second one takes the results back, and each rank moves its pieces of the masters.
// At stage 0 every rank has all the directions, so the owners only gather their results.

/// Updates the parameters whose method is kOrthogonal, if there are any.
class ShardedMuon {
 public:
  /// The most that a wave needs on the device.
  static std::int64_t buffer_bytes(std::span<const Parameter> parameters, const config::EngineConfig& config,
                                   int world_size, bool on_gpu);

  /// State is fetched `chunk_numel` elements at a time.
  ShardedMuon(Context& context, const config::ZeroConfig& zero, const StateArrays& arrays,
              std::int64_t chunk_numel);

  /// As ShardedOptimizer::update.
  void update(std::span<const config::OptimizerConfig> groups, std::span<const std::int64_t> counts,
              float gradient_scale);

 private:
  using Groups = std::span<const config::OptimizerConfig>;

  /// Some of this rank's elements of a matrix, and where they are among a wave's directions.
  struct Part {
    const Matrix* matrix;
    Piece piece;
    std::int64_t offset;
  };

  /// This rank's directions in a wave, which are in the order of their owners.
  struct Directions {
    std::vector<Part> parts;
    /// By owner. At stage 0 each is the wave's longest.
    std::vector<std::int64_t> lengths;
    std::int64_t numel = 0;
  };

  bool sharded() const { return context_.owned.count > 1; }
  void plan(std::span<const std::int64_t> counts);
  Directions lay_out(const Wave& wave) const;
  void advance(const Directions& layout, Groups groups, float gradient_scale, const at::Tensor& directions);
  /// These three work in place, on the device.
  void orthogonalise_on_owners(const Wave& wave, const Directions& layout, Groups groups,
                               const at::Tensor& directions);
  void orthogonalise_replicas(const Wave& wave, Groups groups, const at::Tensor& directions);
  void orthogonalise_owned(const Wave& wave, Groups groups, const at::Tensor& matrices) const;
  void apply(const Directions& layout, Groups groups, const at::Tensor& directions);

  Context& context_;
  const StateArrays& arrays_;
  std::int64_t chunk_numel_;
  std::int64_t least_budget_;
  std::vector<int> parameters_;
  /// The waves are planned anew when other parameters have a gradient.
  std::vector<int> planned_;
  std::vector<Wave> waves_;
};

}  // namespace shardrun::zero
