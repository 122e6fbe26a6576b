#include "runtime/optim/update.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/config/hyperparameters.h"
#include "runtime/ops/operands.h"

namespace shardrun::optim {
namespace {

using config::OptimizerConfig;
using config::OptimizerKind;

kernels::Update describe(const ops::Operands& operands, const OptimizerConfig& config, const Step& step,
                         const Segment& segment) {
  if (step.count < 1) throw Error("update: the count of updates is {}, but starts at 1", step.count);
  const std::int64_t numel = segment.master.numel();
  kernels::Update pass{.numel = numel,
                       .rule = config::optimizer_of(config.kind).rule(config::values_of(config), step),
                       .master = operands.flat<float>("the master", segment.master, numel),
                       .gradient = operands.flat<float>("the gradient", segment.gradient, numel)};

  const int moments = pass.rule.moment_count;
  if (std::ssize(segment.moments) != moments) {
    throw Error("update: this optimizer keeps {} moments, but was given {}", moments, segment.moments.size());
  }
  for (int i = 0; i < moments; ++i)
    pass.moments[i] = operands.flat<float>("a moment", segment.moments[i], numel);

  if (segment.compute.defined()) {
    pass.compute = operands.flat("the compute weights", segment.compute, numel);
    pass.compute_type = operands.type_of("the compute weights", segment.compute);
    if (pass.compute == pass.master) pass.compute = nullptr;
  }
  return pass;
}

}  // namespace

std::vector<std::string> moment_names(const OptimizerConfig& config) {
  return config::optimizer_of(config.kind).moment_names(config::values_of(config));
}

void update(const OptimizerConfig& config, const Step& step, const Segment& segment) {
  const ops::Operands operands("update", segment.master.device());
  operands.backend().update(describe(operands, config, step, segment));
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
