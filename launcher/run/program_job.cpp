#include "launcher/run/program_job.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <random>

#include <fmt/ranges.h>

#include "launcher/agent/inventory.h"
#include "launcher/agent/program.h"
#include "launcher/output/own_files.h"
#include "launcher/run/accelerate.h"
#include "launcher/run/command_line.h"
#include "launcher/run/facade.h"
#include "launcher/sites/numbers.h"
#include "launcher/sites/slurm.h"
#include "proto/names.h"
#include "proto/worker_process.h"
#include "runtime/base/error.h"
#include "runtime/config/parts.h"
#include "runtime/config/source.h"
#include "runtime/config/syntax.h"

namespace shardrun::launcher {
namespace {

namespace fs = std::filesystem;

constexpr int kStaticPort = 29500;
constexpr int kC10dPort = 29400;
constexpr const char* kLoopback = "127.0.0.1";
constexpr const char* kTorchrunSignals = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";
/// DeepSpeed's default, which some clouds' images provide.
constexpr const char* kUsualHostfile = "/job/hostfile";

std::optional<int> node_rank_of(const RunArguments& arguments, int most) {
  if (!arguments.has("node_rank")) return std::nullopt;
  const std::optional<int> rank = parse_count(arguments.text("node_rank"));
  if (rank && *rank <= most) return rank;
  throw InputError("--node_rank is '{}', but it must be an integer from 0 to {}", arguments.text("node_rank"),
                   most);
}

double parse_seconds(const std::string& text, const std::string& name) {
  const double seconds = config::parse_number(text).value_or(-1);
  if (seconds < 0 || seconds > 1e8)
    throw InputError("{} is '{}', but it must be a number of seconds", name, text);
  return seconds;
}

/// The flags that are job keys too, with the defaults and the rules of torchrun and deepspeed where those
/// differ.
config::Settings settings_of(const RunArguments& arguments, std::vector<std::string>& ignored) {
  std::map<std::string, std::string> flags = arguments.flags;
  flags.emplace("max_restarts", "0");
  // PyTorch's own limit on a collective.
  flags.emplace("step_timeout", "1800");
  std::error_code missing;
  if (arguments.is_deepspeed_line && !arguments.has("agents") && fs::is_regular_file(kUsualHostfile, missing))
    flags.emplace("hostfile", kUsualHostfile);
  for (const char* count : {"num_nodes", "num_gpus", "num_accelerators"}) {
    // DeepSpeed takes -1 for no value.
    if (arguments.text(count) == "-1") flags.erase(count);
  }
  if (!arguments.text("rdzv_endpoint").empty()) {
    flags.erase("master_addr");
    flags.erase("master_port");
  }
  // node_rank is read later, and only if the user starts the nodes one by one.
  flags.erase("node_rank");
  return config::read_run_flags(flags, ignored);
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

/// Takes torchrun's rules for nodes that the user starts one by one.
void use_given_endpoint(const RunArguments& arguments, bool under_slurm, config::ClusterConfig& cluster) {
  const std::string backend = arguments.has("rdzv_backend") ? arguments.text("rdzv_backend") : "static";
  if (backend != "static" && backend != "c10d") {
    throw InputError("--rdzv_backend is '{}', but it must be static or c10d; the nodes need no other server",
                     backend);
  }
  if (cluster.master.host.empty() && arguments.is_deepspeed_line) {
    throw InputError("the job has {} nodes, but nothing says which; give a --hostfile", cluster.nnodes->max);
  }
  if (cluster.master.host.empty()) cluster.master.host = kLoopback;
  if (cluster.master.port == 0) cluster.master.port = backend == "static" ? kStaticPort : kC10dPort;
  if (backend == "c10d" && arguments.has("rdzv_endpoint")) return;
  // Slurm's tasks all have the same line, so they cannot all be node 0.
  if (under_slurm && !arguments.has("node_rank")) return;
  cluster.node_rank = node_rank_of(arguments, cluster.nnodes->max - 1).value_or(0);
}

/// Whether the rendezvous is at the user's address and port, which are otherwise the program's.
bool uses_given_endpoint(const config::ClusterConfig& cluster, bool under_slurm) {
  if (!cluster.hostfile.empty()) return cluster.no_ssh;
  const bool several = cluster.nnodes && cluster.nnodes->max > 1 && cluster.agents.empty();
  return several && (!under_slurm || !cluster.master.host.empty());
}

/// Where nothing else places the processes, "auto" and the default mean what they do to torchrun.
void count_as_torchrun(const RunArguments& arguments, config::Settings& settings,
                       config::LaunchConfig& launch) {
  if (!settings.has("nproc_per_node")) {
    if (!arguments.is_deepspeed_line && !arguments.is_accelerate_line) launch.nproc_per_node = 1;
  } else if (settings.text("nproc_per_node") == "auto") {
    const Node node = take_inventory(config::DeviceChoice::kAuto, {});
    launch.nproc_per_node = node.gpus > 0 ? node.gpus : node.cores;
  }
}

std::string random_name() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

/// Slurm's tasks need a folder that all of them see, and what is kept off the console must stay somewhere.
fs::path log_dir_of(const RunArguments& arguments, const Environment& environment) {
  const std::string given = arguments.text("log_dir");
  const std::string synonym = arguments.text("enable_each_rank_log");
  if (!given.empty() && !synonym.empty() && given != synonym)
    throw InputError("--log_dir is {} and --enable_each_rank_log is {}; give only one of them", given,
                     synonym);
  if (!given.empty() || !synonym.empty()) return fs::absolute(given.empty() ? synonym : given);
  const std::optional<std::string> step = slurm_step(environment);
  if (step && !arguments.has("standalone")) return fs::absolute("shardrun-" + *step);
  if (!arguments.has("redirects") && !arguments.has("local_ranks_filter")) return {};
  return fs::absolute(fs::temp_directory_path() / ("shardrun-" + random_name()));
}

/// Whether srun has started other tasks, each of which is a job by itself.
bool is_one_of_several_jobs(const Site& site, const Environment& environment) {
  const bool joins_others = site.hosts.empty() && site.cluster.agents.empty() &&
                            site.cluster.nnodes.value_or(config::NodeRange()).max > 1;
  const std::string tasks = variable(environment, "SLURM_STEP_TASKS_PER_NODE");
  return !joins_others && slurm_step(environment) && !tasks.empty() && tasks != "1";
}

double shutdown_seconds_of(const RunArguments& arguments, const Environment& environment, Seconds usual) {
  constexpr const char* kVariable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT";
  if (arguments.has("shutdown_timeout"))
    return parse_seconds(arguments.text("shutdown_timeout"), "--shutdown_timeout");
  const std::string text = variable(environment, kVariable);
  return text.empty() ? usual.count() : parse_seconds(text, kVariable);
}

void describe_console(const RunArguments& arguments, const Environment& environment, Program& program) {
  const bool hides_all = arguments.has("enable_each_rank_log") && !arguments.has("redirects");
  program.redirects = hides_all ? "3" : arguments.text("redirects");
  program.tee = arguments.text("tee");
  program.local_ranks_filter = arguments.text("local_ranks_filter");
  const std::string prefix = variable(environment, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE");
  program.line_prefix = prefix.empty() ? "[${role_name}${local_rank}]:" : prefix;
}

std::string run_id(const RunArguments& arguments, const Site& site, const Environment& environment) {
  if (!arguments.text("rdzv_id").empty()) return arguments.text("rdzv_id");
  if (std::string job = slurm_job(environment); !job.empty()) return job;
  // Nodes that are started one by one could not agree on a random one.
  return site.hosts.empty() && site.cluster.nnodes && site.cluster.nnodes->max > 1 ? "none" : random_name();
}

void describe_program(const RunArguments& arguments, const Environment& environment, Launch& job,
                      std::vector<std::string>& notes) {
  const bool runs_here = job.site.hosts.empty() && job.site.cluster.agents.empty();
  const CommandLine line = command_line_of(arguments, environment, runs_here);
  Program& program = job.program.emplace();
  program.command = line.head;
  program.command.insert(program.command.end(), arguments.program.begin() + 1, arguments.program.end());
  const bool expected = arguments.is_deepspeed_line && line.is_python && !arguments.has("no_local_rank");
  if (expected || arguments.has("pass_local_rank")) {
    program.local_rank_at = static_cast<int>(line.head.size());
    notes.emplace_back("the program gets --local_rank=N, as under deepspeed; --no_local_rank leaves it out");
  }
  program.variables[kEngineVariable] = engine_of(arguments);
  program.variables["ROLE_NAME"] = arguments.has("role") ? arguments.text("role") : "default";
  program.variables["TORCHELASTIC_SIGNALS_TO_HANDLE"] =
      arguments.has("signals_to_handle") ? arguments.text("signals_to_handle") : kTorchrunSignals;
  program.variables["TORCHELASTIC_RUN_ID"] = run_id(arguments, job.site, environment);
  if (!job.site.cluster.hostfile.empty() && !runs_here) program.python_folder = fs::current_path();
  if (!job.output_dir.empty()) program.error_folder = log_folder(job.output_dir);
  program.variables[protocol::kLogDirVariable] = job.output_dir;
  if (arguments.has("save_seconds")) {
    program.variables[protocol::kSaveSecondsVariable] =
        fmt::to_string(parse_seconds(arguments.text("save_seconds"), "--save_seconds"));
  }
  program.virtual_local_rank = arguments.has("virtual_local_rank");
  program.error_stem = "shardrun-" + random_name();
  describe_console(arguments, environment, program);
}

/// For an address and a port that are not those of the rendezvous.
void give_master_to_program(const config::Endpoint& master, Launch& job) {
  if (master.port != 0) job.program->variables["MASTER_PORT"] = std::to_string(master.port);
  // An address of this host is no use to the program if rank 0 is on another.
  const bool names_coordinator = !job.site.hosts.empty() && !job.site.hosts.front().is_local() &&
                                 job.site.cluster.master.host == master.host;
  if (!master.host.empty() && !names_coordinator) job.program->variables["MASTER_ADDR"] = master.host;
}

}  // namespace

Launch make_program_job(RunArguments arguments) {
  const Environment environment = own_environment();
  const AccelerateLaunch accelerate = translate_accelerate(arguments, environment);
  const bool alone = arguments.has("standalone");
  const bool under_slurm = !alone && !slurm_job(environment).empty();
  std::vector<std::string> ignored = arguments.ignored;
  config::Settings settings = settings_of(arguments, ignored);
  config::ClusterConfig cluster = config::cluster_of(settings);
  const config::Endpoint master = cluster.master;
  const bool listed = !cluster.hostfile.empty() || !cluster.include.empty() || !cluster.exclude.empty();
  const bool as_told = uses_given_endpoint(cluster, under_slurm);
  if (as_told && listed) {
    cluster.node_rank = node_rank_of(arguments, config::kMaxNodes);
  } else if (as_told) {
    use_given_endpoint(arguments, under_slurm, cluster);
  } else if (!alone) {
    cluster.master = {.host = cluster.hostfile.empty() ? "" : master.host};
  }

  Launch job;
  job.plan.launch = config::launch_of(settings);
  job.output_dir = log_dir_of(arguments, environment);
  if (!listed && cluster.agents.empty() && (!under_slurm || as_told))
    count_as_torchrun(arguments, settings, job.plan.launch);
  job.site = find_site(cluster, job.plan.launch);
  if (!job.output_dir.empty() && is_one_of_several_jobs(job.site, environment))
    job.output_dir /= "task-" + variable(environment, "SLURM_PROCID");
  // Unless GPUs are to be counted or shared out, what the program computes on is its own affair.
  if (job.plan.launch.nproc_per_node > 0 && !listed && !job.site.share.is_task)
    job.plan.launch.device = config::DeviceChoice::kCpu;
  job.plan.shutdown = Seconds(shutdown_seconds_of(arguments, environment, job.plan.shutdown));
  std::vector<std::string> notes = accelerate.notes;
  describe_program(arguments, environment, job, notes);
  job.program->variables.insert(accelerate.variables.begin(), accelerate.variables.end());
  if (accelerate.imports_from_here) job.program->python_folder = fs::current_path();
  job.program->signals = signals_named(arguments.text("signals_to_handle"), ignored);
  if (!as_told && !alone && !arguments.has("rdzv_endpoint")) give_master_to_program(master, job);
  if (!ignored.empty()) notes.push_back(fmt::format("ignored: {}", fmt::join(ignored, ", ")));
  job.plan.size = [notes](int) { return Sizing{.notes = notes}; };
  // Finds a malformed option before anything starts.
  describe_process(*job.program, {});
  return job;
}

}  // namespace shardrun::launcher
