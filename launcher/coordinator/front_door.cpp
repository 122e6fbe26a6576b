#include "launcher/coordinator/front_door.h"

#include <algorithm>

#include "launcher/agent/rendezvous.h"
#include "launcher/system/network.h"
#include "launcher/system/this_host.h"

namespace shardrun::launcher {
namespace {

constexpr const char* kLoopback = "127.0.0.1";
constexpr const char* kEverywhere = "0.0.0.0";

bool is_on_loopback(const ListedHost& host) {
  return host.is_local() || (host.daemon && is_loopback_name(host.daemon->host));
}

protocol::Address address_to_listen_on(const Launch& launch) {
  const config::ClusterConfig& cluster = launch.site.cluster;
  protocol::Address address{.host = kLoopback};
  if (has_remote_agents(launch)) {
    // A host's name may stand for a loopback address on that host alone, so only a literal one counts.
    address = {is_loopback_name(cluster.master.host) ? own_address(cluster.master.host) : kEverywhere,
               cluster.master.port};
    const std::vector<ListedHost>& hosts = launch.site.hosts;
    if (cluster.master.host.empty() && !hosts.empty() && std::ranges::all_of(hosts, is_on_loopback))
      address.host = kLoopback;
  }
  if (!cluster.api_address.host.empty()) address.host = cluster.api_address.host;
  if (address.port == 0) address.port = cluster.api_address.port;
  if (cluster.api_address.port != 0 && cluster.api_address.port != address.port) {
    throw InputError("api_address has the port {}, but the rendezvous is at {}; the coordinator has one port",
                     cluster.api_address.port, address.port);
  }
  return address;
}

}  // namespace

bool has_remote_agents(const Launch& launch) {
  const std::vector<ListedHost>& hosts = launch.site.hosts;
  return hosts.empty() ? launch.plan.membership.nodes.max > 1
                       : !std::ranges::all_of(hosts, &ListedHost::is_local);
}

FrontDoor choose_front_door(const Launch& launch) {
  const config::ClusterConfig& cluster = launch.site.cluster;
  FrontDoor door{.listen = address_to_listen_on(launch)};
  door.host = door.listen.host;
  if (door.listen.is_wildcard())
    door.host = has_remote_agents(launch) && !cluster.master.host.empty() ? cluster.master.host : host_name();

  const TlsFiles files{cluster.tls_certificate, cluster.tls_key};
  const bool agents_come = has_remote_agents(launch) && launch.site.hosts.empty();
  const std::optional<SecretDoor> secret =
      agents_come ? find_secret_door(cluster, launch.site.contact_file) : std::nullopt;
  if (secret && door.listen.port == 0 && obstacle_to_listening(kEverywhere, secret->port).empty())
    door.listen.port = secret->port;
  door.credentials = secret ? make_joinable_credentials(secret->secret, secret->purpose, files)
                            : make_credentials(door.listen, files);
  return door;
}

}  // namespace shardrun::launcher
