#include <cstdlib>

#include "launcher/sites/scontrol.h"
#include "launcher/sites/site.h"
#include "launcher/sites/slurm.h"
#include "launcher/sites/ssh.h"

namespace shardrun::launcher {
namespace {

/// What the user says about the nodes wins over Slurm.
Site locate(const config::ClusterConfig& cluster, const config::LaunchConfig& launch,
            const Environment& environment) {
  if (!cluster.hostfile.empty() || !cluster.include.empty() || !cluster.exclude.empty()) {
    return site_of_hostfile(cluster, launch, environment);
  }
  const bool placed_by_hand = !cluster.agents.empty() || (!cluster.master.host.empty() && cluster.nnodes);
  if (placed_by_hand || slurm_job(environment).empty()) return {.cluster = cluster};
  if (!slurm_step(environment)) return site_in_allocation(cluster, environment);
  Site site = site_in_step(cluster, launch.nproc_per_node, environment);
  const config::NodeRange tasks = site.cluster.nnodes.value_or(config::NodeRange());
  if (tasks.max > 1 && tasks.min == tasks.max) listen_for_step_alarm();
  return site;
}

}  // namespace

Site find_site(const config::ClusterConfig& cluster, const config::LaunchConfig& launch) {
  const Environment environment = own_environment();
  Site site = locate(cluster, launch, environment);
  // Workers on this host must not differ from the others.
  for (const auto& [name, value] : site.environment) ::setenv(name.c_str(), value.c_str(), 1);
  if (cluster.requeue && !slurm_job(environment).empty()) {
    site.on_end = [environment](const Ending& ending) { requeue_if_interrupted(ending, environment); };
  }
  return site;
}

}  // namespace shardrun::launcher
