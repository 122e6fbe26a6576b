#include "runtime/optim/update.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/base/seeds.h"
#include "runtime/config/hyperparameters.h"
#include "runtime/ops/operands.h"

namespace shardrun::optim {
namespace {

using config::OptimizerConfig;
using config::OptimizerKind;

kernels::Rule rule_of(const OptimizerConfig& config, const Step& step) {
  if (step.count < 1) throw Error("update: the count of updates is {}, but starts at 1", step.count);
  return config::optimizer_of(config.kind).rule(config::values_of(config), step);
}

/// A pass with neither a gradient nor moments.
kernels::Update describe_weights(const ops::Operands& operands, const OptimizerConfig& config,
                                 const Step& step, const Segment& segment) {
  const std::int64_t numel = segment.master.numel();
  kernels::Update pass{.numel = numel,
                       .rule = rule_of(config, step),
                       .master = operands.flat<float>("the master", segment.master, numel)};
  if (segment.compute.defined()) {
    pass.compute = operands.flat("the compute weights", segment.compute, numel);
    pass.compute_type = operands.type_of("the compute weights", segment.compute);
    if (pass.compute == pass.master) pass.compute = nullptr;
  }
  return pass;
}

kernels::Update describe(const ops::Operands& operands, const OptimizerConfig& config, const Step& step,
                         const Segment& segment) {
  kernels::Update pass = describe_weights(operands, config, step, segment);
  pass.gradient = operands.flat<float>("the gradient", segment.gradient, pass.numel);
  const int moments = pass.rule.moment_count;
  if (std::ssize(segment.moments) != moments) {
    throw Error("update: this optimizer keeps {} moments, but was given {}", moments, segment.moments.size());
  }
  for (int i = 0; i < moments; ++i)
    pass.moments[i] = operands.flat<float>("a moment", segment.moments[i], pass.numel);
  return pass;
}

void expect_method(const OptimizerConfig& config, kernels::Method method) {
  const kernels::Optimizer& optimizer = config::optimizer_of(config.kind);
  if (optimizer.method != method) throw Error("update: {} has no such pass", optimizer.name);
}

kernels::Bf16* direction_data(const ops::Operands& operands, const at::Tensor& direction,
                              std::int64_t numel) {
  return reinterpret_cast<kernels::Bf16*>(operands.flat<at::BFloat16>("the direction", direction, numel));
}

}  // namespace

std::vector<std::string> moment_names(const OptimizerConfig& config) {
  return config::optimizer_of(config.kind).moment_names(config::values_of(config));
}

void update(const OptimizerConfig& config, const Step& step, const Segment& segment) {
  const ops::Operands operands("update", segment.master.device());
  operands.backend().update(describe(operands, config, step, segment));
}

void update_quantised(const OptimizerConfig& config, const Step& step, const Segment& segment,
                      std::string_view parameter, std::int64_t first_element) {
  using kernels::QuantisedBlock;
  expect_method(config, kernels::Method::kQuantised);
  const ops::Operands operands("update", segment.master.device());
  kernels::Update pass = describe_weights(operands, config, step, segment);
  pass.gradient = operands.flat<float>("the gradient", segment.gradient, pass.numel);
  auto* words = operands.flat<std::int32_t>("the moments", segment.moments.at(0),
                                            QuantisedBlock::count(pass.numel) * QuantisedBlock::kWords);
  operands.backend().update_quantised(pass, {.blocks = reinterpret_cast<QuantisedBlock*>(words),
                                             .first_element = first_element,
                                             .seed = derive_seed(0, parameter, step.count)});
}

void muon_direction(const OptimizerConfig& config, const Step& step, const Segment& segment,
                    const at::Tensor& direction) {
  expect_method(config, kernels::Method::kOrthogonal);
  const ops::Operands operands("update", segment.gradient.device());
  const std::int64_t numel = segment.gradient.numel();
  const kernels::Update pass{.numel = numel,
                             .rule = rule_of(config, step),
                             .gradient = operands.flat<float>("the gradient", segment.gradient, numel),
                             .moments = {operands.flat<float>("the momentum", segment.moments.at(0), numel)}};
  operands.backend().muon_direction(pass, direction_data(operands, direction, numel));
}

void muon_update(const OptimizerConfig& config, const Step& step, const Segment& segment,
                 const at::Tensor& orthogonalised) {
  expect_method(config, kernels::Method::kOrthogonal);
  const ops::Operands operands("update", segment.master.device());
  const kernels::Update pass = describe_weights(operands, config, step, segment);
  operands.backend().muon_update(pass, direction_data(operands, orthogonalised, pass.numel));
}

void add_lamb_norms(const OptimizerConfig& config, const Step& step, const Segment& segment,
                    const at::Tensor& sums) {
  if (config.kind != OptimizerKind::kLamb) throw Error("update: only Lamb has norms");
  const ops::Operands operands("update", segment.master.device());
  operands.backend().add_lamb_norms(describe(operands, config, step, segment),
                                    operands.flat<double>("the sums", sums, 2));
}

float trust_ratio(const OptimizerConfig& config, double master_squares, double update_squares) {
  if (master_squares == 0 || update_squares == 0) return 1;
  const double ratio = std::sqrt(master_squares / update_squares);
  return static_cast<float>(std::max(config.min_trust_ratio, std::min(ratio, config.max_trust_ratio)));
}

}  // namespace shardrun::optim
