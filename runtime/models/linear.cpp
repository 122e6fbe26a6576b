#include <utility>

#include "runtime/models/block.h"
#include "runtime/models/projection.h"

namespace shardrun::models {
namespace {

class Linear : public FusingBlock {
 public:
  Linear(ParameterId weight, std::optional<ParameterId> bias, const LinearOptions& options)
      : weight_(weight), bias_(bias), options_(options) {}

  Deferred extend(Deferred input, const Pass& pass) const override {
    return {materialize(std::move(input)), pass[weight_], options_.transposed, pass[bias_]};
  }

  Footprint footprint(Extent& extent) const override { return projection_footprint(extent, options_.out); }

 private:
  ParameterId weight_;
  std::optional<ParameterId> bias_;
  LinearOptions options_;
};

}  // namespace

BlockPtr linear(Blueprint& blueprint, const std::string& name, const LinearOptions& options) {
  std::vector<std::int64_t> shape = {options.out, options.in};
  if (options.transposed) std::swap(shape[0], shape[1]);
  const Origin origin = {.fill = options.uniform ? Fill::kUniform : Fill::kNormal,
                         .deviation = options.deviation.value_or(blueprint.deviation())};
  const ParameterId weight = blueprint.add({.parameter = {name + ".weight", shape}, .origin = origin});
  std::optional<ParameterId> bias;
  if (options.bias) {
    bias = blueprint.add({.parameter = {name + ".bias", {options.out}},
                          .decays = false,
                          .origin = options.uniform ? blueprint[weight].origin : Origin()});
  }
  return std::make_shared<Linear>(weight, bias, options);
}

}  // namespace shardrun::models
