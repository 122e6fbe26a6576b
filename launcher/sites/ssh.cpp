#include "launcher/sites/ssh.h"

#include <algorithm>

#include <boost/algorithm/string/replace.hpp>
#include <wordexp.h>

#include "launcher/agent/inventory.h"
#include "launcher/sites/forwarding.h"
#include "launcher/sites/hostfile.h"
#include "launcher/system/network.h"
#include "launcher/system/this_host.h"
#include "runtime/base/error.h"
#include "runtime/base/text.h"

namespace shardrun::launcher {
namespace {

constexpr int kDeepSpeedPort = 29500;

/// One word for the other host's shell.
std::string shell_word(const std::string& text) {
  return "'" + boost::replace_all_copy(text, "'", R"('\'')") + "'";
}

/// Divides `text` as a shell would, but runs no command that is in it.
void append_words(std::vector<std::string>& command, const std::string& text, std::string_view name) {
  wordexp_t words{};
  if (::wordexp(text.c_str(), &words, WRDE_NOCMD) != 0) {
    throw InputError("{} is {:?}, which is not a list of options for ssh; check its quotes", name, text);
  }
  command.insert(command.end(), words.we_wordv, words.we_wordv + words.we_wordc);
  ::wordfree(&words);
}

/// Up to the host's name. The user's options come first, since ssh keeps the first value of each.
std::vector<std::string> ssh_options(const config::ClusterConfig& cluster, const Environment& environment) {
  std::vector<std::string> command = {"ssh"};
  if (cluster.ssh_port != 0) command.insert(command.end(), {"-p", std::to_string(cluster.ssh_port)});
  append_words(command, cluster.launcher_args, "launcher_args");
  append_words(command, variable(environment, "PDSH_SSH_ARGS_APPEND"), "PDSH_SSH_ARGS_APPEND");
  // A terminal would echo the token that goes to standard input.
  for (const char* option :
       {"BatchMode=yes", "RequestTTY=no", "ConnectTimeout=8", "ServerAliveInterval=15"}) {
    command.insert(command.end(), {"-o", option});
  }
  return command;
}

/// Nothing of the job is in it: that goes through standard input, which no shell reads.
std::string remote_command(const config::ClusterConfig& cluster) {
  std::string agent = fmt::format("exec {} agent --stdin", shell_word(own_program()));
  if (cluster.venv_script.empty()) return agent;
  const std::string script = cluster.venv_script;
  const std::string word = script.starts_with("~/") ? "~/" + shell_word(script.substr(2))
                                                    : shell_word(std::filesystem::absolute(script).string());
  return fmt::format(". {} </dev/null && {}", word, agent);
}

bool is_this_host(const Host& host) {
  const std::string name = lower_case(host.name);
  const std::string own = lower_case(host_name());
  return name == "localhost" || name == "127.0.0.1" || name == own || name == own.substr(0, own.find('.'));
}

std::vector<Host> listed_hosts(const config::ClusterConfig& cluster, const config::LaunchConfig& launch) {
  if (!cluster.hostfile.empty()) return read_hostfile(cluster.hostfile);
  const Node node = take_inventory(launch.device, {});
  return {{"localhost", first_slots(node.gpus > 0 ? node.gpus : node.cores)}};
}

std::vector<Host> chosen_hosts(const config::ClusterConfig& cluster, const config::LaunchConfig& launch) {
  HostFilter filter{.include = cluster.include, .exclude = cluster.exclude};
  if (cluster.nnodes) filter.least_hosts = cluster.nnodes->min;
  if (cluster.nnodes) filter.most_hosts = cluster.nnodes->max;
  if (launch.nproc_per_node > 0) filter.slots = launch.nproc_per_node;
  return select_hosts(listed_hosts(cluster, launch), filter);
}

Share share_of(const Host& host) {
  return {.name = host.name, .workers = static_cast<int>(host.slots.size()), .devices = host.slots};
}

/// The user runs the same command on each host.
void take_own_part(Site& site, const std::vector<Host>& hosts) {
  config::ClusterConfig& cluster = site.cluster;
  const auto listed = static_cast<int>(std::ranges::find_if(hosts, is_this_host) - hosts.begin());
  const int rank = cluster.node_rank.value_or(listed);
  if (rank >= std::ssize(hosts)) {
    throw InputError("no_ssh needs this host's place among the job's {} hosts; give --node_rank from 0 to {}",
                     hosts.size(), hosts.size() - 1);
  }
  cluster.node_rank = rank;
  site.share = share_of(hosts[rank]);
  const std::string& first = hosts.front().name;
  if (cluster.master.host.empty()) cluster.master.host = first.substr(first.find('@') + 1);
  if (cluster.master.port == 0) cluster.master.port = kDeepSpeedPort;
}

}  // namespace

Site site_of_hostfile(const config::ClusterConfig& cluster, const config::LaunchConfig& launch,
                      const Environment& environment) {
  const std::vector<Host> hosts = chosen_hosts(cluster, launch);
  const auto count = static_cast<int>(hosts.size());
  Site site{.cluster = cluster};
  site.cluster.nnodes = {cluster.nnodes ? cluster.nnodes->min : count, count};
  if (count == 1 && is_this_host(hosts.front())) {
    site.share = share_of(hosts.front());
    return site;
  }
  if (cluster.no_ssh) {
    take_own_part(site, hosts);
    return site;
  }

  const std::vector<std::string> ssh = ssh_options(cluster, environment);
  const auto own = cluster.venv_script.empty() ? std::ranges::find_if(hosts, is_this_host) : hosts.end();
  for (auto host = hosts.begin(); host != hosts.end(); ++host) {
    ListedHost& listed = site.hosts.emplace_back(ListedHost{.share = share_of(*host)});
    if (host == own) continue;
    listed.command = ssh;
    listed.command.insert(listed.command.end(), {host->name, remote_command(cluster)});
  }
  site.environment = forwarded_environment(environment);
  site.exports = read_exports(environment);
  // To DeepSpeed, master_addr names the first host. The coordinator is on this host, so it drops any other.
  if (!cluster.master.host.empty() && own_address(cluster.master.host).empty()) site.cluster.master = {};
  return site;
}

}  // namespace shardrun::launcher
