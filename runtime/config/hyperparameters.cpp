#include "runtime/config/hyperparameters.h"

#include "runtime/config/keys.h"

namespace shardrun::config {
namespace {

/// Calls `visit` with the member of `config` that holds a hyperparameter.
template <typename Config, typename Visit>
auto with_member(Config& config, std::string_view name, Visit visit) {
  const kernels::Optimizer& optimizer = optimizer_of(config.kind);
  const kernels::Hyperparameter& wanted = optimizer.hyperparameter(name);
  if (name == "lr") return visit(config.learning_rate);
  if (name == "weight_decay") return visit(config.weight_decay);
  if (name == "beta1") return visit(config.beta1);
  if (name == "beta2") return visit(config.beta2);
  if (name == "eps") return visit(config.epsilon);
  if (name == "decoupled_weight_decay") return visit(config.decoupled_decay);
  if (name == "bias_correction") return visit(config.bias_correction);
  if (name == "min_coeff") return visit(config.min_trust_ratio);
  if (name == "max_coeff") return visit(config.max_trust_ratio);
  if (name == "eps_inside_sqrt") return visit(config.epsilon_inside_sqrt);
  if (name == "momentum") return visit(config.momentum);
  if (name == "dampening") return visit(config.dampening);
  if (name == "nesterov") return visit(config.nesterov);
  return visit(config.others.at(&wanted - optimizer.hyperparameters.data()));
}

}  // namespace

double OptimizerConfig::get(std::string_view name) const {
  const auto value = with_member(*this, name, [](std::optional<double> member) { return member; });
  return value ? *value : optimizer_of(kind).hyperparameter(name).fallback;
}

void OptimizerConfig::set(std::string_view name, double value) {
  with_member(*this, name, [&](auto& member) { member = value; });
}

std::map<std::string, std::variant<bool, double>> OptimizerConfig::hyperparameters() const {
  std::map<std::string, std::variant<bool, double>> values;
  for (const kernels::Hyperparameter& one : optimizer_of(kind).hyperparameters) {
    auto& value = values[std::string(one.name)] = get(one.name);
    if (one.type == kernels::kSwitch) value = get(one.name) != 0;
  }
  return values;
}

OptimizerConfig defaults_of(OptimizerKind kind) {
  OptimizerConfig config{.kind = kind};
  for (const kernels::Hyperparameter& one : optimizer_of(kind).hyperparameters)
    config.set(one.name, one.fallback);
  return config;
}

std::map<std::string, OptimizerConfig> torch_optimizers() {
  std::map<std::string, OptimizerConfig> classes;
  for (int kind = 0; kind < std::ssize(kernels::optimizers()); ++kind) {
    const OptimizerConfig config = defaults_of(static_cast<OptimizerKind>(kind));
    for (const std::string& name : split(optimizer_of(config.kind).torch_classes)) classes[name] = config;
  }
  return classes;
}

}  // namespace shardrun::config
