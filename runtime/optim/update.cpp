#include "runtime/optim/update.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/ops/operands.h"

namespace shardrun::optim {
namespace {

using config::OptimizerConfig;
using config::OptimizerKind;
using kernels::Rule;

Rule rule_of(const OptimizerConfig& config) {
  switch (config.kind) {
    case OptimizerKind::kAdam:
      return Rule::kAdam;
    case OptimizerKind::kLamb:
      return Rule::kLamb;
    case OptimizerKind::kLion:
      return Rule::kLion;
    case OptimizerKind::kAdagrad:
      return Rule::kAdagrad;
    case OptimizerKind::kSgd:
      break;
  }
  return config.momentum == 0 ? Rule::kSgd : Rule::kMomentumSgd;
}

kernels::Average average(double keep, double gain) {
  return {.keep = static_cast<float>(keep), .gain = static_cast<float>(gain)};
}

kernels::Coefficients coefficients(const OptimizerConfig& config, const Step& step) {
  const Rule rule = rule_of(config);
  const auto bias = [&](double beta) {
    return config.bias_correction ? 1 - std::pow(beta, static_cast<double>(step.count)) : 1;
  };
  kernels::Coefficients k{.gradient_scale = step.gradient_scale,
                          .first = average(config.beta1, 1 - config.beta1),
                          .second = average(config.beta2, 1 - config.beta2),
                          .epsilon = static_cast<float>(config.epsilon),
                          .nesterov = config.nesterov};

  if (rule == Rule::kLion || (rule == Rule::kAdam && config.decoupled_decay)) {
    k.shrink = static_cast<float>(1 - config.learning_rate * config.weight_decay);
  } else {
    k.decay = static_cast<float>(config.weight_decay);
  }

  double step_size = config.learning_rate;
  if (rule == Rule::kAdam) {
    step_size /= bias(config.beta1);
    k.root_scale = static_cast<float>(1 / std::sqrt(bias(config.beta2)));
  } else if (rule == Rule::kLamb) {
    step_size *= step.trust_ratio * std::sqrt(bias(config.beta2)) / bias(config.beta1);
    if (config.epsilon_inside_sqrt) std::swap(k.epsilon, k.epsilon_inside_root);
  } else if (rule == Rule::kMomentumSgd) {
    // The buffer starts as the first gradient, undampened.
    k.first = average(config.momentum, step.count == 1 ? 1 : 1 - config.dampening);
  }
  k.step_size = static_cast<float>(step_size);
  return k;
}

kernels::Update describe(const ops::Operands& operands, const OptimizerConfig& config, const Step& step,
                         const Segment& segment) {
  if (step.count < 1) throw Error("update: the count of updates is {}, but starts at 1", step.count);
  const std::int64_t numel = segment.master.numel();
  kernels::Update pass{.numel = numel,
                       .rule = rule_of(config),
                       .coefficients = coefficients(config, step),
                       .master = operands.flat<float>("the master", segment.master, numel),
                       .gradient = operands.flat<float>("the gradient", segment.gradient, numel)};

  const int moments = kernels::moment_count(pass.rule);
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
  switch (rule_of(config)) {
    case Rule::kAdam:
    case Rule::kLamb:
      return {"exp_avg", "exp_avg_sq"};
    case Rule::kLion:
      return {"exp_avg"};
    case Rule::kAdagrad:
      return {"sum"};
    case Rule::kMomentumSgd:
      return {"momentum_buffer"};
    case Rule::kSgd:
      break;
  }
  return {};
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
