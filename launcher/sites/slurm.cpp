#include "launcher/sites/slurm.h"

#include <algorithm>
#include <fstream>
#include <numeric>

#include <unistd.h>

#include "launcher/sites/host_list.h"
#include "launcher/sites/numbers.h"
#include "launcher/sites/scontrol.h"
#include "launcher/system/network.h"
#include "launcher/system/this_host.h"
#include "proto/worker_process.h"
#include "runtime/base/error.h"
#include "runtime/base/host_memory.h"

namespace shardrun::launcher {
namespace {

struct Variable {
  std::string name;
  std::string value;
};

/// The first of them that is set; without any, the first with no value.
Variable first_of(const Environment& environment, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (std::string value = variable(environment, name); !value.empty()) return {name, std::move(value)};
  }
  return {*names.begin(), ""};
}

int count_below(const Variable& given, int limit) {
  const std::optional<int> count = parse_count(given.value);
  if (count && *count < limit) return *count;
  throw InputError("{} is '{:.40}', but it must be a number below {}", given.name, given.value, limit);
}

/// A count for each of `nodes`.
std::vector<int> counts_by_node(const Variable& given, std::size_t nodes) {
  std::vector<int> counts = expand_counts(given.value, given.name);
  if (counts.size() == nodes && std::ranges::count(counts, 0) == 0) return counts;
  throw InputError("{} is '{:.200}', which does not fit the {} nodes of Slurm's list", given.name,
                   given.value, nodes);
}

struct Step {
  std::vector<std::string> nodes;
  /// By node.
  std::vector<int> tasks;
  int total_tasks = 0;
  int own_task = 0;
  int own_node = 0;
};

Step read_step(const Environment& environment) {
  Step step;
  const Variable nodes =
      first_of(environment, {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"});
  step.nodes = expand_host_list(nodes.value, nodes.name);
  const Variable tasks = first_of(environment, {"SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"});
  step.tasks = counts_by_node(tasks, step.nodes.size());
  const std::size_t total = std::accumulate(step.tasks.begin(), step.tasks.end(), std::size_t{0});
  if (total > kMaxHosts) throw InputError("the step has {} tasks, and the most is {}", total, kMaxHosts);
  step.total_tasks = static_cast<int>(total);
  step.own_task = count_below(first_of(environment, {"SLURM_PROCID"}), step.total_tasks);
  step.own_node = count_below(first_of(environment, {"SLURM_NODEID"}), static_cast<int>(step.nodes.size()));
  return step;
}

void check_workers(const Step& step, int workers) {
  for (std::size_t node = 0; workers > 0 && node < step.nodes.size(); ++node) {
    if (step.tasks[node] == workers) continue;
    throw InputError(
        "nproc_per_node is {}, but srun started {} on {}, and each task is one worker; use "
        "--nproc_per_node auto, or srun --ntasks-per-node=1",
        workers, counted(step.tasks[node], "task"), step.nodes[node]);
  }
}

/// The tasks that the job cannot do without.
int least_tasks(const Step& step, const std::optional<config::NodeRange>& wanted) {
  if (!wanted) return step.total_tasks;
  const auto nodes = std::ssize(step.nodes);
  if (nodes < wanted->min || nodes > wanted->max) {
    throw InputError(
        "nnodes is {}, but srun started the job on {}; leave nnodes out, or change srun's --nodes",
        wanted->min == wanted->max ? std::to_string(wanted->min)
                                   : fmt::format("{}:{}", wanted->min, wanted->max),
        nodes);
  }
  std::vector<int> tasks = step.tasks;
  std::ranges::sort(tasks);
  return std::accumulate(tasks.begin(), tasks.begin() + wanted->min, 0);
}

/// How the other nodes reach this one. Slurm's name for a node need not be one that they can look up.
std::string address_for_others(const std::string& node) {
  if (node.empty()) return host_name();
  std::string address = variable(describe_in_slurm("node", node), "NodeAddr");
  if (!address.empty()) return address;
  return own_address(node).empty() ? host_name() : node;
}

/// One task that has all of the job's processors and GPUs on `node`, whatever the job's own tasks have.
std::vector<std::string> srun_command(const std::string& node, int cpus) {
  std::vector<std::string> command = {"env"};
  for (const char* name :
       {"SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_CPUS_PER_TASK",
        "SLURM_CPUS_PER_GPU", "SLURM_NTASKS_PER_GPU", "SLURM_CPU_BIND", "SLURM_DISTRIBUTION"}) {
    command.insert(command.end(), {"-u", name});
  }
  command.insert(command.end(), {"srun", "--nodelist=" + node, "--nodes=1", "--ntasks=1",
                                 "--ntasks-per-node=1", fmt::format("--cpus-per-task={}", cpus), "--overlap",
                                 "--export=ALL", "--quiet", own_program(), "agent", "--stdin"});
  return command;
}

/// sbatch hands the variables of a step that it was called in to the script, so only the title of the task's
/// parent, "slurmstepd: [JOB.batch]", tells the two apart.
bool is_batch_script(int task_pid) {
  const auto parent = read_number(fmt::format("/proc/{}/status", task_pid), "PPid:");
  std::string title;
  if (parent) std::getline(std::ifstream(fmt::format("/proc/{}/cmdline", *parent)), title);
  return title.find(".batch]") != std::string::npos;
}

/// Under `srun --pty bash`. The steps that are started there inherit the variable, but not the terminal.
bool is_typed_in_shell(const Environment& environment, int task_pid) {
  return environment.contains("SLURM_PTY_PORT") && task_pid != ::getpid() &&
         std::ifstream("/dev/tty").is_open();
}

}  // namespace

std::string slurm_job(const Environment& environment) {
  // The job belongs to the `shardrun run` that started this process.
  if (environment.contains(protocol::kProgramVariable)) return "";
  return first_of(environment, {"SLURM_JOB_ID", "SLURM_JOBID"}).value;
}

std::optional<std::string> slurm_step(const Environment& environment) {
  // The steps that Slurm makes for its own shells have numbers beyond an int.
  const std::optional<int> step = parse_count(first_of(environment, {"SLURM_STEP_ID", "SLURM_STEPID"}).value);
  if (!step || slurm_job(environment).empty()) return std::nullopt;
  const int task_pid = parse_count(variable(environment, "SLURM_TASK_PID")).value_or(0);
  if (is_batch_script(task_pid) || is_typed_in_shell(environment, task_pid)) return std::nullopt;
  return fmt::format("{}.{}", slurm_job(environment), *step);
}

Site site_in_step(const config::ClusterConfig& cluster, int workers, const Environment& environment) {
  const Step step = read_step(environment);
  const bool one_node = step.nodes.size() == 1;
  Site site{.cluster = cluster, .share = {.name = step.nodes[step.own_node]}};
  // Each node has a job of its own.
  if (cluster.nnodes && cluster.nnodes->max == 1 && !one_node) return site;

  site.cluster.nnodes = {least_tasks(step, cluster.nnodes), step.total_tasks};
  if (step.total_tasks == 1) return site;
  if (step.total_tasks > std::ssize(step.nodes)) {
    check_workers(step, workers);
    site.share.workers = 1;
    site.share.is_task = true;
  }
  site.cluster.node_rank = step.own_task;
  site.shares_console = true;
  const int restarts = parse_count(variable(environment, "SLURM_RESTART_COUNT")).value_or(0);
  site.cluster.rdzv_id = fmt::format("{}.{}", slurm_step(environment).value(), restarts);
  if (one_node) {
    site.cluster.master.host = "127.0.0.1";
  } else {
    site.cluster.master.host = step.own_task == 0 ? address_for_others(site.share.name) : step.nodes.front();
  }
  return site;
}

Site site_in_allocation(const config::ClusterConfig& cluster, const Environment& environment) {
  const Variable list = first_of(environment, {"SLURM_JOB_NODELIST", "SLURM_NODELIST"});
  Site site{.cluster = cluster};
  // A session that ssh opened on one of the job's nodes knows only the job's number.
  if (list.value.empty()) return site;
  const std::vector<std::string> nodes = expand_host_list(list.value, list.name);
  const std::string own_node = variable(environment, "SLURMD_NODENAME");
  const config::NodeRange wanted =
      cluster.nnodes.value_or(config::NodeRange{1, static_cast<int>(nodes.size())});
  if (wanted.min > std::ssize(nodes)) {
    throw InputError("the job needs {} nodes, but Slurm has given it {}", wanted.min, nodes.size());
  }
  const int used = std::min(wanted.max, static_cast<int>(nodes.size()));
  site.cluster.nnodes = {cluster.nnodes ? wanted.min : used, used};
  site.share.name = own_node;
  if (used == 1 && (!own_node.empty() || nodes.front() == host_name())) return site;

  const std::vector<int> cpus =
      counts_by_node(first_of(environment, {"SLURM_JOB_CPUS_PER_NODE"}), nodes.size());
  for (int index = 0; index < used; ++index) {
    ListedHost& host = site.hosts.emplace_back(ListedHost{.share = {.name = nodes[index]}});
    if (nodes[index] != own_node) host.command = srun_command(nodes[index], cpus[index]);
  }
  site.cluster.master.host = address_for_others(own_node);
  return site;
}

}  // namespace shardrun::launcher
