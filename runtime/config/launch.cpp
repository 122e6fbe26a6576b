#include <cmath>

#include "runtime/base/error.h"
#include "runtime/base/numbers.h"
#include "runtime/config/cluster_config.h"
#include "runtime/config/keys.h"
#include "runtime/config/parts.h"
#include "runtime/config/source.h"
#include "runtime/config/syntax.h"

namespace shardrun::config {
namespace {

constexpr int kMaxWorkers = 4096;
constexpr int kMaxNodes = 4096;
constexpr int kMaxPort = 65535;
constexpr Type kPort{Shape::kInteger, 0, kMaxPort};
constexpr Type kSeconds{.shape = Shape::kNumber, .min = 0, .max = 1e8, .excludes_min = true};

int worker_count(Settings& settings) {
  const std::string text = settings.text("nproc_per_node");
  if (text == "gpu") settings.imply("device", "cuda", "nproc_per_node");
  if (text == "auto" || text == "gpu") return 0;
  const double count = parse_number(text).value_or(0);
  if (count < 1 || count > kMaxWorkers || count != std::floor(count)) {
    throw InputError("{}, but it must be auto, gpu, or an integer from 1 to {}",
                     settings.quote("nproc_per_node"), kMaxWorkers);
  }
  return static_cast<int>(count);
}

void add_cluster_keys(KeyTable& t) {
  t.honoured(
      "nnodes", kText, "",
      "Nodes: a number, or MIN:MAX to go on when some leave or arrive (default: 1, or all that are listed)");
  t.honoured("node_rank", {Shape::kInteger, 0, kMaxNodes}, "", "This node's number; 0 coordinates");
  t.honoured("master_addr", kText, "", "The coordinator's host, in a job on several nodes");
  t.honoured("master_port", kPort, "0",
             "The coordinator's port, in a job on several nodes; 0 is any free one");
  t.honoured("rdzv_endpoint", kText, "", "HOST[:PORT], in place of master_addr and master_port");
  t.honoured("rdzv_id", kText, "", "A node joins only a job with the same one");
  t.honoured("local_addr", kText, "", "The address at which the other nodes reach this one");
  t.honoured("join_timeout", kSeconds, "600", "Seconds to wait for enough nodes");
  t.honoured("last_call_timeout", {Shape::kNumber, 0, kSeconds.max}, "5",
             "Seconds to wait for more nodes once there are MIN");
  t.honoured("hostfile", kPath, "", "Lines of HOST slots=N, to run on over ssh");
  t.honoured("include", kText, "", "The only hosts and slots to use: HOST[:SLOT,...], joined by @");
  t.honoured("exclude", kText, "", "Hosts and slots to leave out, written as include is");
  t.honoured("ssh_port", kPort, "0", "The port of the hosts' ssh servers; 0 leaves it to ssh");
  t.honoured("launcher_args", kText, "", "More options for ssh");
  t.honoured("no_ssh", kBoolean, "false",
             "The command is run on each host of the hostfile, with its node_rank");
  t.honoured("venv_script", kText, "", "A script that each host's shell reads first");
  t.honoured("agents", {Shape::kList}, "", "HOST[:PORT] of each standing `shardrun agent` to run on");
  t.honoured("requeue", kBoolean, "false", "Have Slurm requeue a job that a signal stopped");
  t.honoured("secret_file", kPath, "", "The secret that nodes share (default: ~/.config/shardrun/secret)");
  t.honoured("api_address", kText, "",
             "HOST[:PORT] on which the coordinator listens; 0.0.0.0 opens its API to other hosts");
  t.honoured("tls_certificate", kPath, "",
             "The coordinator's certificate, as PEM (default: one made for the job)");
  t.honoured("tls_key", kPath, "", "That certificate's key, as PEM");
  t.alias("num_nodes", "nnodes");
  t.harmless("standalone rdzv_backend", kAnything, "The coordinator is the rendezvous");
}

std::optional<int> integer_up_to(int most, std::string_view text) {
  const auto number = to_number<int>(text);
  return number && *number >= 0 && *number <= most ? number : std::nullopt;
}

Endpoint endpoint_at(Settings& settings, const std::string& key) {
  return settings.has(key) && !settings.text(key).empty()
             ? parse_endpoint(settings.text(key), settings.find(key)->source)
             : Endpoint();
}

/// An endpoint wins, as in torchrun, unless it is in a file and the address is a flag.
Endpoint master_of(Settings& settings) {
  const auto is_flag = [&](const char* key) {
    return settings.has(key) && settings.find(key)->origin == Origin::kFlag;
  };
  Endpoint master = endpoint_at(settings, "master_addr");
  if (settings.has("master_port")) master.port = static_cast<int>(settings.integer("master_port"));
  Endpoint endpoint = endpoint_at(settings, "rdzv_endpoint");
  if (endpoint.host.empty() || (is_flag("master_addr") && !is_flag("rdzv_endpoint"))) return master;
  if (endpoint.port == 0) endpoint.port = master.port;
  return endpoint;
}

void check_cluster(const ClusterConfig& cluster, const Settings& settings) {
  if (cluster.nnodes && cluster.node_rank >= cluster.nnodes->max) {
    throw InputError("{}, but {}; nodes are numbered from 0", settings.quote("node_rank"),
                     settings.quote("nnodes"));
  }
  if (!cluster.agents.empty() && !cluster.hostfile.empty()) {
    throw InputError("{}, and {}; keep one", settings.quote("agents"), settings.quote("hostfile"));
  }
}

}  // namespace

std::string Endpoint::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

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

ClusterConfig resolve_cluster(const JobSource& source) {
  Settings settings = unpack(source);
  translate_sharding(settings);
  ClusterConfig cluster{.node_rank = settings.optional_integer("node_rank"),
                        .master = master_of(settings),
                        .rdzv_id = settings.text("rdzv_id"),
                        .local_addr = endpoint_at(settings, "local_addr").host,
                        .join_timeout_seconds = settings.number("join_timeout"),
                        .last_call_seconds = settings.number("last_call_timeout"),
                        .hostfile = settings.text("hostfile"),
                        .include = settings.text("include"),
                        .exclude = settings.text("exclude"),
                        .ssh_port = static_cast<int>(settings.integer("ssh_port")),
                        .launcher_args = settings.text("launcher_args"),
                        .no_ssh = settings.boolean("no_ssh"),
                        .venv_script = settings.text("venv_script"),
                        .requeue = settings.boolean("requeue"),
                        .api_address = endpoint_at(settings, "api_address"),
                        .secret_file = settings.text("secret_file"),
                        .tls_certificate = settings.text("tls_certificate"),
                        .tls_key = settings.text("tls_key")};
  if (settings.has("nnodes"))
    cluster.nnodes = parse_node_range(settings.text("nnodes"), settings.find("nnodes")->source);
  for (const std::string& agent : split(settings.text("agents"), "\n"))
    cluster.agents.push_back(parse_endpoint(agent, settings.find("agents")->source));
  check_cluster(cluster, settings);
  return cluster;
}

void add_launch_keys(KeyTable& t) {
  t.honoured("nproc_per_node", kText, "auto",
             "Workers: a number, or auto or gpu for one per GPU (one on a host without any)");
  t.honoured("device", one_of("auto cpu cuda"), "auto", "What the workers compute on");
  t.honoured("use_cpu", kBoolean, "false", "True is the device cpu");
  t.honoured("collectives", one_of("auto nccl gloo shm"), "auto", "The transport between workers");
  t.honoured("max_restarts", kCount, "3", "Recoveries before the job fails");
  t.honoured("heartbeat_timeout", kSeconds, "10", "Seconds until a silent worker is a fault");
  t.honoured("step_timeout", kSeconds, "300", "Seconds until a job without progress is a fault");
  t.alias("no_cuda", "use_cpu");
  t.alias("num_gpus", "nproc_per_node");
  add_cluster_keys(t);
  t.unsupported("use_mps_device tpu_num_cores tpu_metrics_debug", "false",
                "The devices are CPUs and NVIDIA GPUs");
}

LaunchConfig launch_of(Settings& settings) {
  if (is_set_to(settings, "use_cpu", true)) settings.imply("device", "cpu", "use_cpu");
  const LaunchConfig launch{.nproc_per_node = worker_count(settings),
                            .device = choice<DeviceChoice>(settings, "device"),
                            .collectives = choice<Transport>(settings, "collectives"),
                            .max_restarts = static_cast<int>(settings.integer("max_restarts")),
                            .heartbeat_timeout_seconds = settings.number("heartbeat_timeout"),
                            .step_timeout_seconds = settings.number("step_timeout")};
  if (launch.device == DeviceChoice::kCpu && launch.collectives == Transport::kNccl) {
    throw InputError("{}, which needs GPUs, but the device is cpu; use shm or gloo",
                     settings.quote("collectives"));
  }
  return launch;
}

}  // namespace shardrun::config
