#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "runtime/optim/methods.h"
#include "runtime/zero/state/context.h"

namespace shardrun::zero {

optim::Method method_of(const config::OptimizerConfig& optimizer, const Parameter& parameter);

/// This rank's arrays of the optimizer's moments. Under most optimizers they are laid out as the masters are.
/// Under one that updates some parameters by a method of its own, each method has arrays that hold only its
/// parameters' pieces, end to end.
class Moments {
 public:
  /// What the parameters of one method share. It has an fp32 array for each name, except that kQuantised has
  /// one of int32, which holds the QuantisedBlocks.
  struct Group {
    optim::Method method;
    std::vector<std::string> names;
    std::vector<offload::StateArray*> arrays;
    /// Of the parameters, with padding.
    std::int64_t numel = 0;
  };

  /// For all ranks together, if they shard the moments.
  static std::int64_t bytes(std::span<const Parameter> parameters, const Layout& layout,
                            const config::OptimizerConfig& optimizer);

  Moments(Context& context, const config::OptimizerConfig& optimizer);
  /// `make` returns an array of zeros that outlives this.
  void allocate(const std::function<offload::StateArray*(std::int64_t numel, at::ScalarType)>& make);

  const Group& group_of(int parameter) const { return groups_[places_[parameter].group]; }
  /// A frozen parameter has names, but no moments.
  const std::vector<std::string>& names(int parameter) const { return group_of(parameter).names; }
  bool has(int parameter, const std::string& slot) const;

  /// Cuts the owned share into chunks of up to `max_numel` elements, each of which belongs to one group.
  std::vector<Chunk> chunks(std::int64_t max_numel) const;
  const Group& group_of(const Chunk& chunk) const;
  /// Where one of those chunks, or a part of an owned piece, lies in its group's arrays.
  offload::Range range(const Chunk& chunk) const;
  offload::Range range(const Piece& part) const;

  /// Returns any part of an owned piece in fp32. It may be a copy, and on the host. Any thread may call it.
  at::Tensor load(const Piece& part, const std::string& slot) const;
  /// The part must be the whole owned piece, or a chunk.
  void store(const Piece& part, const std::string& slot, const at::Tensor& values);

 private:
  struct Place {
    int group = 0;
    /// What to add to a piece's position among the masters.
    std::int64_t shift = 0;
  };

  bool follows_masters() const { return groups_.size() == 1; }
  int index_of(int parameter, const std::string& slot) const;

  Context& context_;
  /// The first is the element-wise one.
  std::vector<Group> groups_;
  std::vector<Place> places_;
};

}  // namespace shardrun::zero
