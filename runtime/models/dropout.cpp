#include <utility>

#include <ATen/ops/dropout.h>

#include "runtime/models/fusion.h"
#include "runtime/models/operators.h"

namespace shardrun::models {
namespace {

class Dropout : public FusingBlock {
 public:
  explicit Dropout(double probability) : probability_(probability) {}

  Deferred extend(Deferred input, const Pass& pass) const override {
    if (!pass.training || probability_ == 0) return input;
    if (input.blends()) input = {materialize(std::move(input))};
    input.dropout = probability_;
    return input;
  }

  Footprint footprint(Extent& extent) const override {
    return {0, probability_ == 0 ? 0 : 2 * extent.bytes()};
  }

 private:
  double probability_;
};

}  // namespace

at::Tensor dropped(const at::Tensor& input, double probability) {
  if (!has_kernels(input)) return at::dropout(input, probability, /*train=*/true);
  return materialize({.values = input, .dropout = probability});
}

BlockPtr dropout(double probability) { return std::make_shared<Dropout>(probability); }

}  // namespace shardrun::models
