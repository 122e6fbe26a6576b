#include "launcher/run/program_job.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <limits>
#include <random>

#include <fmt/ranges.h>

#include "launcher/agent/inventory.h"
#include "launcher/output/log_files.h"
#include "launcher/run/command_line.h"
#include "launcher/run/process.h"
#include "launcher/sites/numbers.h"
#include "launcher/sites/slurm.h"
#include "proto/names.h"
#include "proto/worker_process.h"
#include "runtime/base/error.h"
#include "runtime/config/keys.h"
#include "runtime/config/syntax.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxWorkers = 4096;
constexpr int kMaxPort = 65535;
constexpr int kStaticPort = 29500;
constexpr int kC10dPort = 29400;
constexpr const char* kLoopback = "127.0.0.1";
constexpr const char* kTorchrunSignals = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";
/// DeepSpeed's default, which some clouds' images provide.
constexpr const char* kUsualHostfile = "/job/hostfile";
/// PyTorch's own limit on a collective.
constexpr double kStepTimeoutSeconds = 1800;

std::optional<int> count_flag(const RunArguments& arguments, const std::string& flag, int least = 0,
                              int most = std::numeric_limits<int>::max()) {
  if (!arguments.has(flag)) return std::nullopt;
  const std::optional<int> count = parse_count(arguments.text(flag));
  if (count && *count >= least && *count <= most) return count;
  throw InputError("--{} is '{}', but it must be an integer from {} to {}", flag, arguments.text(flag), least,
                   most);
}

double parse_seconds(const std::string& text, const std::string& name) {
  const double seconds = config::parse_number(text).value_or(-1);
  if (seconds < 0 || seconds > 1e8)
    throw InputError("{} is '{}', but it must be a number of seconds", name, text);
  return seconds;
}

/// The one of several synonyms that was given, or "". DeepSpeed takes -1 for no value.
std::string given_flag(const RunArguments& arguments, std::initializer_list<const char*> synonyms) {
  std::string given;
  for (const char* flag : synonyms) {
    if (!arguments.has(flag) || (flag != *synonyms.begin() && arguments.text(flag) == "-1")) continue;
    if (!given.empty() && arguments.text(given) != arguments.text(flag)) {
      throw InputError("--{} is {} and --{} is {}; give only one of them", given, arguments.text(given), flag,
                       arguments.text(flag));
    }
    given = flag;
  }
  return given;
}

std::optional<config::NodeRange> nodes_of(const RunArguments& arguments) {
  if (arguments.has("min_elastic_nodes") || arguments.has("max_elastic_nodes")) {
    const std::string range = arguments.text("min_elastic_nodes") + ':' + arguments.text("max_elastic_nodes");
    return config::parse_node_range(range, "--min_elastic_nodes with --max_elastic_nodes");
  }
  const std::string flag = given_flag(arguments, {"nnodes", "num_nodes"});
  if (flag.empty()) return std::nullopt;
  return config::parse_node_range(arguments.text(flag), "--" + flag);
}

config::Endpoint master_of(const RunArguments& arguments) {
  if (const std::string endpoint = arguments.text("rdzv_endpoint"); !endpoint.empty()) {
    // Port 0 asks for a free one.
    return config::parse_endpoint(
        endpoint.ends_with(":0") ? endpoint.substr(0, endpoint.size() - 2) : endpoint, "--rdzv_endpoint");
  }
  config::Endpoint master;
  const std::string address = arguments.text("master_addr");
  if (!address.empty()) master = config::parse_endpoint(address, "--master_addr");
  master.port = count_flag(arguments, "master_port", 0, kMaxPort).value_or(master.port);
  return master;
}

/// Returns is_host, and adds the keys that have no effect to `ignored`.
std::optional<bool> read_rendezvous_settings(const std::string& text, config::ClusterConfig& cluster,
                                             std::vector<std::string>& ignored) {
  std::optional<bool> is_host;
  for (const std::string& item : config::split(text, ",")) {
    const std::vector<std::string> pair = config::split(item, "= ");
    if (pair.size() != 2) throw InputError("--rdzv_conf has '{}', but it must be KEY=VALUE,...", item);
    const std::string name = pair[0] + " in --rdzv_conf";
    if (pair[0] == "timeout" || pair[0] == "join_timeout") {
      cluster.join_timeout_seconds = parse_seconds(pair[1], name);
    } else if (pair[0] == "last_call_timeout") {
      cluster.last_call_seconds = parse_seconds(pair[1], name);
    } else if (pair[0] == "is_host") {
      is_host = config::parse_boolean(pair[1]);
      if (!is_host) throw InputError("{} is '{}', but it must be true or false", name, pair[1]);
    } else {
      ignored.push_back(name);
    }
  }
  return is_host;
}

/// As with torchrun, a name that cannot be handled is no error.
std::vector<int> signals_named(const std::string& names, std::vector<std::string>& ignored) {
  // These cannot be caught, or are the launcher's own affair.
  constexpr std::array kOwn = {SIGKILL, SIGSTOP, SIGCHLD, SIGPIPE, SIGXFSZ, SIGSEGV, SIGBUS, SIGFPE, SIGILL};
  std::vector<int> signals;
  for (const std::string& name : config::split(names, ", ")) {
    int signal = SIGRTMAX;
    while (signal > 0 && protocol::signal_name(signal) != (name.starts_with("SIG") ? name : "SIG" + name))
      --signal;
    if (signal == 0 || std::ranges::count(kOwn, signal) > 0) {
      ignored.push_back(name + " in --signals_to_handle");
    } else if (signal != SIGHUP) {
      // A hangup is passed on anyway, except under nohup.
      signals.push_back(signal);
    }
  }
  return signals;
}

fs::path path_flag(const RunArguments& arguments, const std::string& flag) {
  return arguments.text(flag).empty() ? fs::path() : fs::absolute(arguments.text(flag));
}

fs::path hostfile_of(const RunArguments& arguments) {
  std::error_code ignored;
  const bool implied = arguments.is_deepspeed_line && !arguments.has("hostfile") && !arguments.has("agents");
  return implied && fs::is_regular_file(kUsualHostfile, ignored) ? kUsualHostfile
                                                                 : path_flag(arguments, "hostfile");
}

config::ClusterConfig cluster_of(const RunArguments& arguments) {
  config::ClusterConfig cluster{.nnodes = nodes_of(arguments),
                                .rdzv_id = arguments.text("rdzv_id"),
                                .local_addr = arguments.text("local_addr"),
                                .hostfile = hostfile_of(arguments),
                                .include = arguments.text("include"),
                                .exclude = arguments.text("exclude"),
                                .ssh_port = count_flag(arguments, "ssh_port", 1, kMaxPort).value_or(0),
                                .launcher_args = arguments.text("launcher_args"),
                                .no_ssh = arguments.has("no_ssh"),
                                .venv_script = arguments.text("venv_script"),
                                .requeue = arguments.has("requeue"),
                                .secret_file = path_flag(arguments, "secret_file")};
  for (const std::string& agent : config::split(arguments.text("agents"), ",")) {
    cluster.agents.push_back(config::parse_endpoint(agent, "--agents"));
  }
  return cluster;
}

/// Takes torchrun's rules for nodes that the user starts one by one.
void use_given_endpoint(const RunArguments& arguments, bool under_slurm, config::ClusterConfig& cluster) {
  const std::string backend = arguments.has("rdzv_backend") ? arguments.text("rdzv_backend") : "static";
  if (backend != "static" && backend != "c10d") {
    throw InputError("--rdzv_backend is '{}', but it must be static or c10d; the nodes need no other server",
                     backend);
  }
  cluster.master = master_of(arguments);
  if (cluster.master.host.empty() && arguments.is_deepspeed_line) {
    throw InputError("the job has {} nodes, but nothing says which; give a --hostfile", cluster.nnodes->max);
  }
  if (cluster.master.host.empty()) cluster.master.host = kLoopback;
  if (cluster.master.port == 0) cluster.master.port = backend == "static" ? kStaticPort : kC10dPort;
  if (backend == "c10d" && arguments.has("rdzv_endpoint")) return;
  // Slurm's tasks all have the same line, so they cannot all be node 0.
  if (under_slurm && !arguments.has("node_rank")) return;
  cluster.node_rank = count_flag(arguments, "node_rank", 0, cluster.nnodes->max - 1).value_or(0);
}

void keep_to_this_node(config::ClusterConfig& cluster) {
  if (!cluster.hostfile.empty() || !cluster.agents.empty())
    throw InputError("--standalone is for this node alone, so it takes neither --hostfile nor --agents");
  cluster.nnodes = {1, 1};
  cluster.master = {.host = kLoopback};
}

/// Whether the rendezvous is at the user's address and port, which are otherwise the program's.
bool uses_given_endpoint(const RunArguments& arguments, const config::ClusterConfig& cluster,
                         bool under_slurm) {
  if (!cluster.hostfile.empty()) return cluster.no_ssh;
  const bool several = cluster.nnodes && cluster.nnodes->max > 1 && cluster.agents.empty();
  return several && (!under_slurm || !master_of(arguments).host.empty());
}

config::LaunchConfig launch_of(const RunArguments& arguments, bool placed_by_site) {
  config::LaunchConfig launch{.max_restarts = count_flag(arguments, "max_restarts").value_or(0),
                              .step_timeout_seconds = kStepTimeoutSeconds};
  for (const auto& [name, seconds] : {std::pair("heartbeat_timeout", &launch.heartbeat_timeout_seconds),
                                      std::pair("step_timeout", &launch.step_timeout_seconds)}) {
    if (arguments.has(name)) *seconds = parse_seconds(arguments.text(name), fmt::format("--{}", name));
    if (*seconds == 0) throw InputError("--{} must be above 0", name);
  }
  const std::string flag = given_flag(arguments, {"nproc_per_node", "num_gpus", "num_accelerators"});
  const std::string text = arguments.text(flag);
  if (text == "gpu") {
    launch.device = config::DeviceChoice::kCuda;
  } else if (text == "cpu" || (text == "auto" && !placed_by_site)) {
    const Node node =
        take_inventory(text == "cpu" ? config::DeviceChoice::kCpu : config::DeviceChoice::kAuto, {});
    launch.nproc_per_node = node.gpus > 0 ? node.gpus : node.cores;
  } else if (!flag.empty() && text != "auto") {
    launch.nproc_per_node = parse_count(text).value_or(0);
    if (launch.nproc_per_node < 1 || launch.nproc_per_node > kMaxWorkers) {
      throw InputError("--{} is '{}', but it must be gpu, cpu, auto, or an integer from 1 to {}", flag, text,
                       kMaxWorkers);
    }
  } else if (!placed_by_site && !arguments.is_deepspeed_line) {
    launch.nproc_per_node = 1;
  }
  return launch;
}

std::string random_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

/// Slurm's tasks need a folder that all of them see, and what is kept off the console must stay somewhere.
fs::path log_dir_of(const RunArguments& arguments, const Environment& environment) {
  const std::string flag = given_flag(arguments, {"log_dir", "enable_each_rank_log"});
  if (!arguments.text(flag).empty()) return path_flag(arguments, flag);
  const std::optional<std::string> step = slurm_step(environment);
  if (step && !arguments.has("standalone")) return fs::absolute("shardrun-" + *step);
  if (!arguments.has("redirects") && !arguments.has("local_ranks_filter")) return {};
  return fs::temp_directory_path() / ("shardrun-" + random_name());
}

/// Whether srun has started other tasks, each of which is a job by itself.
bool is_one_of_several_jobs(const Site& site, const Environment& environment) {
  const bool joins_others = site.hosts.empty() && site.cluster.agents.empty() &&
                            site.cluster.nnodes.value_or(config::NodeRange()).max > 1;
  const std::string tasks = variable(environment, "SLURM_STEP_TASKS_PER_NODE");
  return !joins_others && slurm_step(environment) && !tasks.empty() && tasks != "1";
}

double shutdown_seconds_of(const RunArguments& arguments, const Environment& environment, double usual) {
  constexpr const char* kVariable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT";
  if (arguments.has("shutdown_timeout"))
    return parse_seconds(arguments.text("shutdown_timeout"), "--shutdown_timeout");
  const std::string text = variable(environment, kVariable);
  return text.empty() ? usual : parse_seconds(text, kVariable);
}

void set_variable(Program& program, const std::string& name, const std::string& value) {
  program.options[option::kVariablePrefix + name] = value;
}

void describe_console(const RunArguments& arguments, const Environment& environment, Program& program) {
  if (arguments.has("enable_each_rank_log")) program.options[option::kRedirects] = "3";
  for (const char* flag : {option::kRedirects, option::kTee, option::kRanksFilter, option::kVirtualRank}) {
    if (arguments.has(flag)) program.options[flag] = arguments.text(flag);
  }
  const std::string prefix = variable(environment, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE");
  program.options[option::kLinePrefix] = prefix.empty() ? "[${role_name}${local_rank}]:" : prefix;
}

std::string run_id(const RunArguments& arguments, const Site& site, const Environment& environment) {
  if (!arguments.text("rdzv_id").empty()) return arguments.text("rdzv_id");
  if (std::string job = slurm_job(environment); !job.empty()) return job;
  // Nodes that are started one by one could not agree on a random one.
  return site.hosts.empty() && site.cluster.nnodes && site.cluster.nnodes->max > 1 ? "none" : random_name();
}

void describe_program(const RunArguments& arguments, const Environment& environment, ProgramJob& job) {
  const bool runs_here = job.site.hosts.empty() && job.site.cluster.agents.empty();
  const CommandLine line = command_line_of(arguments, environment, runs_here);
  Program& program = job.program;
  program.command = line.head;
  program.command.insert(program.command.end(), arguments.program.begin() + 1, arguments.program.end());
  const bool expected = arguments.is_deepspeed_line && line.is_python && !arguments.has("no_local_rank");
  if (expected || arguments.has("pass_local_rank")) {
    program.options[option::kLocalRankAt] = std::to_string(line.head.size());
    job.notes.emplace_back(
        "the program gets --local_rank=N, as under deepspeed; --no_local_rank leaves it out");
  }
  set_variable(program, "ROLE_NAME", arguments.has("role") ? arguments.text("role") : "default");
  set_variable(program, "TORCHELASTIC_SIGNALS_TO_HANDLE",
               arguments.has("signals_to_handle") ? arguments.text("signals_to_handle") : kTorchrunSignals);
  set_variable(program, "TORCHELASTIC_RUN_ID", run_id(arguments, job.site, environment));
  if (!job.site.cluster.hostfile.empty() && !runs_here)
    program.options[option::kPythonFolder] = fs::current_path();
  if (!job.log_dir.empty()) program.options[option::kErrorFolder] = log_folder(job.log_dir);
  set_variable(program, protocol::kLogDirVariable, job.log_dir);
  if (arguments.has("save_seconds")) {
    set_variable(program, protocol::kSaveSecondsVariable,
                 fmt::to_string(parse_seconds(arguments.text("save_seconds"), "--save_seconds")));
  }
  program.options[option::kErrorStem] = "shardrun-" + random_name();
  describe_console(arguments, environment, program);
}

/// For an address and a port that are not those of the rendezvous.
void give_master_to_program(const config::Endpoint& master, ProgramJob& job) {
  if (master.port != 0) set_variable(job.program, "MASTER_PORT", std::to_string(master.port));
  // It is this host's, and rank 0 is on another.
  const bool names_coordinator = !job.site.hosts.empty() && !job.site.hosts.front().is_local() &&
                                 job.site.cluster.master.host == master.host;
  if (!master.host.empty() && !names_coordinator) set_variable(job.program, "MASTER_ADDR", master.host);
}

}  // namespace

ProgramJob make_program_job(const RunArguments& arguments) {
  const Environment environment = own_environment();
  const bool alone = arguments.has("standalone");
  const bool under_slurm = !alone && !slurm_job(environment).empty();
  config::ClusterConfig cluster = cluster_of(arguments);
  std::vector<std::string> ignored = arguments.ignored;
  const std::optional<bool> is_host = read_rendezvous_settings(arguments.text("rdzv_conf"), cluster, ignored);
  if (alone) keep_to_this_node(cluster);
  const bool listed = !cluster.hostfile.empty() || !cluster.include.empty() || !cluster.exclude.empty();
  const bool as_told = uses_given_endpoint(arguments, cluster, under_slurm);
  if (as_told && listed) {
    cluster.master = master_of(arguments);
    cluster.node_rank = count_flag(arguments, "node_rank");
  } else if (as_told) {
    use_given_endpoint(arguments, under_slurm, cluster);
  } else if (!cluster.hostfile.empty()) {
    cluster.master.host = master_of(arguments).host;
  }

  ProgramJob job{
      .launch = launch_of(arguments, listed || !cluster.agents.empty() || (under_slurm && !as_told)),
      .log_dir = log_dir_of(arguments, environment)};
  job.site = find_site(cluster, job.launch);
  job.site.is_host = is_host;
  if (!job.log_dir.empty() && is_one_of_several_jobs(job.site, environment))
    job.log_dir /= "task-" + variable(environment, "SLURM_PROCID");
  // Unless GPUs are to be counted or shared out, what the program computes on is its own affair.
  if (job.launch.nproc_per_node > 0 && !listed && !job.site.share.is_task)
    job.launch.device = config::DeviceChoice::kCpu;
  job.shutdown_seconds = shutdown_seconds_of(arguments, environment, job.shutdown_seconds);
  describe_program(arguments, environment, job);
  job.program.options[option::kSignals] =
      fmt::to_string(fmt::join(signals_named(arguments.text("signals_to_handle"), ignored), ","));
  if (!as_told && !alone && !arguments.has("rdzv_endpoint"))
    give_master_to_program(master_of(arguments), job);
  if (!ignored.empty()) job.notes.push_back(fmt::format("ignored: {}", fmt::join(ignored, ", ")));
  // Finds a malformed option before anything starts.
  describe_process(job.program, {});
  return job;
}

}  // namespace shardrun::launcher
