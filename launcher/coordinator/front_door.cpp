#include "launcher/coordinator/front_door.h"

#include <algorithm>

#include "launcher/agent/meeting.h"
#include "launcher/agent/network.h"

namespace shardrun::launcher {
namespace {

constexpr const char* kLoopback = "127.0.0.1";
constexpr const char* kEverywhere = "0.0.0.0";

protocol::Address address_to_listen_on(const Launch& launch) {
  const config::ClusterConfig& cluster = launch.site.cluster;
  protocol::Address address{.host = kLoopback};
  if (has_remote_agents(launch)) {
    // A host's name may stand for a loopback address on that host alone, so only a literal one counts.
    address = {is_loopback_name(cluster.master.host) ? own_address(cluster.master.host) : kEverywhere,
               cluster.master.port};
  }
  if (!cluster.api_address.host.empty()) address.host = cluster.api_address.host;
  if (address.port == 0) address.port = cluster.api_address.port;
  if (cluster.api_address.port != 0 && cluster.api_address.port != address.port) {
    throw InputError("api_address has the port {}, but the nodes meet at {}; the coordinator has one port",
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
  const std::optional<std::string> secret = agents_come ? job_secret(cluster) : std::nullopt;
  door.credentials = secret ? make_joinable_credentials(*secret, job_purpose(cluster), files)
                            : make_credentials(door.listen, files);
  return door;
}

}  // namespace shardrun::launcher
