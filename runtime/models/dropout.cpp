#include <utility>

#include <ATen/ops/dropout.h>

#include "runtime/models/fusion.h"
#include "runtime/models/operators.h"

namespace shardrun::models {

at::Tensor dropped(const at::Tensor& input, double probability) {
  if (!has_kernels(input)) return at::dropout(input, probability, /*train=*/true);
  return materialize({.values = input, .dropout = probability});
}

BlockPtr dropout(double probability) {
  const auto extend = [=](Deferred input, const Pass& pass) {
    if (!pass.training || probability == 0) return input;
    if (input.blends()) input = {materialize(std::move(input))};
    input.dropout = probability;
    return input;
  };
  const auto footprint = [=](Extent& extent) {
    return Footprint{0, probability == 0 ? 0 : 2 * extent.bytes()};
  };
  return make_fusing_block({extend, footprint});
}

}  // namespace shardrun::models
