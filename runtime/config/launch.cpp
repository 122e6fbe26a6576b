#include <cmath>

#include "runtime/base/error.h"
#include "runtime/base/host_cores.h"
#include "runtime/base/numbers.h"
#include "runtime/config/parts.h"
#include "runtime/config/syntax.h"

namespace shardrun::config {
namespace {

constexpr int kMaxWorkers = 4096;
constexpr int kMaxPort = static_cast<int>(kPort.max);

int worker_count(Settings& settings) {
  const std::string text = settings.text("nproc_per_node");
  if (text == "gpu") settings.imply("device", "cuda", "nproc_per_node");
  if (text == "auto" || text == "gpu") return 0;
  if (text == "cpu") {
    settings.imply("device", "cpu", "nproc_per_node");
    return usable_cores();
  }
  const double count = parse_number(text).value_or(0);
  if (count < 1 || count > kMaxWorkers || count != std::floor(count)) {
    throw InputError("{}, but it must be auto, gpu, cpu, or an integer from 1 to {}",
                     settings.quote("nproc_per_node"), kMaxWorkers);
  }
  return static_cast<int>(count);
}

std::optional<int> integer_up_to(int most, std::string_view text) {
  const auto number = to_number<int>(text);
  return number && *number >= 0 && *number <= most ? number : std::nullopt;
}

/// "N" or "MIN:MAX".
NodeRange parse_node_range(std::string_view text, std::string_view source) {
  const std::size_t colon = text.find(':');
  const std::optional<int> least = integer_up_to(kMaxNodes, text.substr(0, colon));
  const std::optional<int> most =
      colon == std::string_view::npos ? least : integer_up_to(kMaxNodes, text.substr(colon + 1));
  if (!least || !most || *least < 1 || *least > *most) {
    throw InputError("{} is {}, but it must be N or MIN:MAX, with 1 <= MIN <= MAX <= {}", source, text,
                     kMaxNodes);
  }
  return {*least, *most};
}

Endpoint endpoint_at(Settings& settings, const std::string& key) {
  return settings.has(key) ? parse_endpoint(settings.text(key), settings.find(key)->source) : Endpoint();
}

/// An endpoint wins, as in torchrun, unless it is in a file and the address is a flag.
Endpoint master_of(Settings& settings) {
  const auto is_flag = [&](const char* key) {
    return settings.has(key) && settings.find(key)->origin == Origin::kFlag;
  };
  Endpoint master = endpoint_at(settings, "master_addr");
  if (settings.has("master_port")) master.port = static_cast<int>(settings.integer("master_port"));
  const Endpoint endpoint = endpoint_at(settings, "rdzv_endpoint");
  if (is_flag("master_addr") && !is_flag("rdzv_endpoint")) return master;
  return {endpoint.host.empty() ? master.host : endpoint.host,
          endpoint.port == 0 ? master.port : endpoint.port};
}

void translate_rendezvous(Settings& settings) {
  const std::string timeout =
      settings.has("rdzv_conf.join_timeout") ? "rdzv_conf.join_timeout" : "rdzv_conf.timeout";
  if (settings.has(timeout)) settings.imply("join_timeout", settings.text(timeout), timeout);
  const std::string last_call = "rdzv_conf.last_call_timeout";
  if (settings.has(last_call)) settings.imply("last_call_timeout", settings.text(last_call), last_call);
}

std::optional<NodeRange> nodes_of(Settings& settings) {
  const std::string least = settings.text("min_elastic_nodes");
  const std::string most = settings.text("max_elastic_nodes");
  if (!least.empty() || !most.empty())
    return parse_node_range(least + ':' + most, "min_elastic_nodes with max_elastic_nodes");
  if (!settings.has("nnodes")) return std::nullopt;
  return parse_node_range(settings.text("nnodes"), settings.find("nnodes")->source);
}

/// An address and a number of nodes keep the launcher from asking Slurm for them.
void keep_to_this_node(ClusterConfig& cluster, const Settings& settings) {
  for (const char* key : {"hostfile", "agents"}) {
    if (!settings.has(key)) continue;
    settings.refuse("{}, which is for this node alone, but {}; keep one", "standalone", key);
  }
  cluster.nnodes = {1, 1};
  cluster.master = {.host = "127.0.0.1"};
}

void check_cluster(const ClusterConfig& cluster, const Settings& settings) {
  if (cluster.nnodes && cluster.node_rank >= cluster.nnodes->max) {
    settings.refuse("{}, but {}; nodes are numbered from 0", "node_rank",
                    settings.has("max_elastic_nodes") ? "max_elastic_nodes" : "nnodes");
  }
  if (!cluster.agents.empty() && !cluster.hostfile.empty()) {
    settings.refuse("{}, and {}; keep one", "agents", "hostfile");
  }
}

}  // namespace

std::string Endpoint::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

Endpoint parse_endpoint(std::string_view text, std::string_view source) {
  std::string_view host = text;
  std::optional<int> port = 0;
  const std::size_t colon = text.rfind(':');
  const bool has_port =
      colon != std::string_view::npos && (colon == text.find(':') || text[colon - 1] == ']');
  if (has_port) {
    host = text.substr(0, colon);
    port = integer_up_to(kMaxPort, text.substr(colon + 1));
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const auto belongs = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_' || c == ':';
  };
  if (!port || !std::ranges::all_of(host, belongs)) {
    throw InputError("{} is {}, but it must be HOST or HOST:PORT, with a port up to {}", source, text,
                     kMaxPort);
  }
  return {std::string(host), *port};
}

ClusterConfig cluster_of(Settings& settings) {
  translate_rendezvous(settings);
  auto cluster = read_fields<ClusterConfig>(settings);
  cluster.local_addr = endpoint_at(settings, "local_addr").host;
  cluster.api_address = endpoint_at(settings, "api_address");
  if (settings.boolean("standalone")) {
    keep_to_this_node(cluster, settings);
  } else {
    cluster.nnodes = nodes_of(settings);
    cluster.node_rank = settings.optional_integer("node_rank");
    cluster.master = master_of(settings);
    settings.read("rdzv_conf.is_host", cluster.is_host);
  }
  for (const std::string& agent : settings.list("agents"))
    cluster.agents.push_back(parse_endpoint(agent, settings.find("agents")->source));
  check_cluster(cluster, settings);
  return cluster;
}

LaunchConfig launch_of(Settings& settings) {
  if (is_set_to(settings, "use_cpu", true)) settings.imply("device", "cpu", "use_cpu");
  const int workers = worker_count(settings);
  auto launch = read_fields<LaunchConfig>(settings);
  launch.nproc_per_node = workers;
  if (launch.device == DeviceChoice::kCpu && launch.collectives == Transport::kNccl) {
    settings.refuse("{}, which needs GPUs, but the device is cpu; use shm or gloo", "collectives");
  }
  return launch;
}

}  // namespace shardrun::config
