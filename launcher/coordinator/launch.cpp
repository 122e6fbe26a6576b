#include "launcher/coordinator/launch.h"

#include <algorithm>
#include <csignal>

#include <sys/resource.h>

#include "launcher/agent/rendezvous.h"
#include "launcher/agent/stop_signals.h"
#include "launcher/agent/worker_process.h"
#include "launcher/output/console_queue.h"
#include "launcher/sites/forwarding.h"
#include "launcher/system/network.h"
#include "launcher/system/this_host.h"
#include "proto/worker_process.h"

namespace shardrun::launcher {
namespace {

/// gRPC waits for ever for a thread or a socket that it cannot have.
void check_resource_limits(std::size_t workers) {
  const auto require = [](auto resource, rlim_t least, const char* flag, rlim_t unit) {
    rlimit limit{};
    if (::getrlimit(resource, &limit) != 0 || limit.rlim_cur >= least) return;
    throw InputError("`ulimit {}` is {}, which is too low to start a job; raise it to at least {}", flag,
                     limit.rlim_cur / unit, least / unit);
  };
  require(RLIMIT_NOFILE, 64 + 4 * workers, "-n", 1);
  require(RLIMIT_DATA, rlim_t{256} << 20, "-d", 1024);
  require(RLIMIT_AS, rlim_t{1} << 30, "-v", 1024);
}

void list_standing_agents(Site& site) {
  if (!site.hosts.empty() || site.cluster.agents.empty()) return;
  site.environment = forwarded_environment(own_environment());
  site.exports = read_exports(own_environment());
  // A standing agent is of an installation of its own.
  for (const char* name : {"SHARDRUN_WORKER", "SHARDRUN_PYTHON"}) {
    site.environment.erase(name);
    remove_exports(site.exports, name);
  }
  for (config::Endpoint daemon : site.cluster.agents) {
    if (daemon.port == 0) daemon.port = kDaemonPort;
    site.hosts.push_back({.share = {.name = daemon.host}, .daemon = daemon});
  }
}

Membership membership_of(const Launch& launch) {
  const config::ClusterConfig& cluster = launch.site.cluster;
  const int listed = static_cast<int>(launch.site.hosts.size());
  Membership membership{
      .nodes = cluster.nnodes.value_or(config::NodeRange{std::max(1, listed), std::max(1, listed)}),
      .job_id = cluster.rdzv_id,
      .version = version(),
      .runs_program = launch.program.has_value(),
      .join_timeout = Seconds(cluster.join_timeout_seconds),
      .last_call = Seconds(cluster.last_call_seconds)};
  for (const ListedHost& host : launch.site.hosts) membership.listed.push_back(host.share.name);
  if (listed > 0 && membership.nodes.min > listed) {
    throw InputError("nnodes asks for at least {}, but the list has {}", membership.nodes.min,
                     counted(listed, "host"));
  }
  if (listed == 0 && cluster.node_rank >= membership.nodes.max) {
    throw InputError("node_rank is {}, but the job has {}; give nnodes", *cluster.node_rank,
                     counted(membership.nodes.max, "node"));
  }
  return membership;
}

bool coordinates(const Site& site, const Membership& membership) {
  const config::ClusterConfig& cluster = site.cluster;
  if (!site.hosts.empty() || membership.nodes.max == 1) return true;
  if (cluster.node_rank) return cluster.node_rank == 0;
  if (cluster.is_host) return *cluster.is_host;
  if (cluster.master.host.empty()) {
    throw InputError(
        "the job has several nodes, but nothing says which coordinates; give each its node_rank, or all of "
        "them an rdzv_endpoint, or name a hostfile");
  }
  // A Unix socket's name has room for about 100 bytes, so the job is named by a hash.
  const std::size_t job = std::hash<std::string>()(job_purpose(cluster, site.contact_file));
  return !own_address(cluster.master.host).empty() &&
         is_first_to_claim(fmt::format("shardrun-{}-{:x}", ::geteuid(), job));
}

/// Unset if this host is not one of the job's nodes.
std::optional<AgentOptions> own_agent(const Launch& launch, bool coordinator) {
  const Site& site = launch.site;
  const auto listed = std::ranges::find_if(site.hosts, &ListedHost::is_local);
  if (!site.hosts.empty() && listed == site.hosts.end()) return std::nullopt;
  const Membership& membership = launch.plan.membership;
  const bool has_peers = membership.nodes.max > 1 || site.hosts.size() > 1;
  AgentOptions agent{
      .application = {.node = take_inventory(launch.plan.launch.device,
                                             site.hosts.empty() ? site.share : listed->share),
                      .node_rank = coordinator ? std::optional<int>(listed - site.hosts.begin())
                                               : site.cluster.node_rank,
                      .job_id = membership.job_id,
                      .version = membership.version,
                      .runs_program = membership.runs_program,
                      .remote = !coordinator},
      .program = launch.program,
      .has_peers = has_peers,
      .open_to_network = !is_loopback_name(site.cluster.master.host),
      .shares_console = site.shares_console};
  agent.local_address = has_peers ? chosen_address(site.cluster.local_addr) : "127.0.0.1";
  // Each node's own command line says how many workers it has.
  Node& node = agent.application.node;
  node.workers = static_cast<int>(place_workers(launch.plan.launch, {node}).size());
  check_resource_limits(node.workers);
  if (!launch.program) agent.worker_program = worker_program();
  return agent;
}

}  // namespace

void prepare_signals() {
  for (const int signal : protocol::stop_signals()) {
    std::signal(signal, [](int) { ::_exit(static_cast<int>(ExitCode::kStopped)); });
  }
  // A job outlives whoever reads its console, and reports a file that is too large like a full disk.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

Ending take_part(Launch launch) {
  queue_console();
  if (launch.program) added_stop_signals = launch.program->signals;
  apply_exports(launch.site.exports);
  list_standing_agents(launch.site);
  launch.plan.membership = membership_of(launch);
  const bool coordinator = coordinates(launch.site, launch.plan.membership);
  if (coordinator) return run_job(launch, own_agent(launch, coordinator));
  std::optional<AgentOptions> agent;
  try {
    agent = own_agent(launch, coordinator);
  } catch (const Error& error) {
    report_setup_error(launch, error.what());
    throw;
  }
  return {.code = rendezvous_and_serve(launch.site.cluster, launch.site.contact_file, *agent)};
}

void report_setup_error(const Launch& launch, const std::string& problem) {
  const Site& site = launch.site;
  if (!site.cluster.agents.empty()) return;
  try {
    const Membership membership = membership_of(launch);
    if (coordinates(site, membership)) return;
    send_setup_error(site.cluster, site.contact_file,
                     {.node = {.host = site.share.name.empty() ? host_name() : site.share.name},
                      .job_id = membership.job_id,
                      .version = membership.version,
                      .runs_program = membership.runs_program,
                      .remote = true,
                      .setup_error = problem});
  } catch (const Error&) {
    // The caller's own error is the one to report.
    return;
  }
}

}  // namespace shardrun::launcher
