#include "worker/train/optimizer_groups.h"

#include <algorithm>

#include "runtime/zero/state/moments.h"
#include "worker/train/workload.h"

namespace shardrun::worker {

std::vector<zero::Parameter> engine_parameters(const Workload& workload) {
  const std::vector<models::Parameter>& all = workload.model->parameters();
  const std::string prefix = workload.model->base_prefix();
  const auto in_body = [&](const models::Parameter& parameter) { return parameter.name.starts_with(prefix); };
  // Some models, such as T5, have a prefix that none of their names has.
  const bool has_body = std::ranges::any_of(all, in_body);
  std::vector<zero::Parameter> parameters;
  parameters.reserve(all.size());
  for (const models::Parameter& parameter : all) {
    const bool decays = parameter.decays || workload.job.decay_all_parameters;
    parameters.push_back({.name = parameter.name,
                          .tensor = parameter.tensor,
                          .group = decays ? kDecayingGroup : kExemptGroup,
                          .in_head = has_body && !in_body(parameter)});
  }
  return parameters;
}

std::vector<std::string> moment_names(const Workload& workload, const zero::Parameter& parameter) {
  const config::OptimizerConfig& optimizer = workload.job.engine.optimizer;
  return optim::moment_names(optimizer, zero::method_of(optimizer, parameter));
}

}  // namespace shardrun::worker
