#include "launcher/run/flags.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <string_view>

#include <fmt/ranges.h>

#include "launcher/sites/this_host.h"
#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/syntax.h"

namespace shardrun::launcher {
namespace {

/// kBoth is also for torchrun's flags of supervision, which say nothing of what the program was written for.
enum class From { kTorchrun, kDeepSpeed, kBoth, kOurs };
using enum From;

struct Flag {
  std::string_view name;
  From from;
  /// What the help calls its value; empty for a switch.
  std::string_view value;
  /// Empty for a flag that is taken but has no effect.
  std::string_view meaning;
  char letter = '\0';
};

constexpr Flag kFlags[] = {
    {"nproc_per_node", kTorchrun, "N", "Processes on each node: a number, gpu, cpu or auto"},
    {"nnodes", kTorchrun, "N|MIN:MAX", "Nodes; with a range, the job goes on as they come and go"},
    {"node_rank", kBoth, "N", "This node's number; node 0 coordinates"},
    {"master_addr", kBoth, "HOST", "Node 0"},
    {"master_port", kBoth, "PORT", "The rendezvous port, or else the program's MASTER_PORT"},
    {"rdzv_endpoint", kTorchrun, "HOST[:PORT]", "In place of the last two"},
    {"rdzv_backend", kTorchrun, "NAME", "static, or c10d for nodes without a node_rank"},
    {"rdzv_id", kTorchrun, "ID", "The job's name; nodes with another are refused"},
    {"rdzv_conf", kTorchrun, "KEY=VALUE,...", "is_host, and timeout, join_timeout and last_call_timeout"},
    {"local_addr", kTorchrun, "HOST", "How the other nodes reach this one"},
    {"standalone", kTorchrun, "", "This node alone, whatever Slurm or nnodes says"},
    {"max_restarts", kBoth, "N", "Restarts of all processes before the job fails (default 0)"},
    {"shutdown_timeout", kBoth, "SECONDS", "Between a signal and SIGKILL (default 30)"},
    {"signals_to_handle", kBoth, "SIGNAL,...", "More signals to pass on, and then stop"},
    {"module", kBoth, "", "PROGRAM is a Python module", 'm'},
    {"no_python", kBoth, "", "Run PROGRAM itself, whatever its name"},
    {"run_path", kTorchrun, "", "Run PROGRAM with Python, whatever its name"},
    {"log_dir", kBoth, "DIR", "The job's folder: each rank's log, and the status"},
    {"redirects", kBoth, "STREAMS", "Keep off the console: 1 stdout, 2 stderr, 3 both, or 0:1,1:3", 'r'},
    {"tee", kBoth, "STREAMS", "Show on the console, after the role and the local rank", 't'},
    {"local_ranks_filter", kBoth, "N,...", "Show only these local ranks on the console"},
    {"role", kTorchrun, "NAME", "The program's ROLE_NAME"},
    {"virtual_local_rank", kTorchrun, "", "Each process sees only its own GPU, and has LOCAL_RANK 0"},
    {"hostfile", kDeepSpeed, "FILE", "Start the job over ssh on these lines of HOST slots=N", 'H'},
    {"include", kDeepSpeed, "HOST[:SLOT,...]@...", "Only these hosts and slots", 'i'},
    {"exclude", kDeepSpeed, "HOST[:SLOT,...]@...", "All but these", 'e'},
    {"num_nodes", kDeepSpeed, "N", "As nnodes"},
    {"num_gpus", kDeepSpeed, "N", "As nproc_per_node"},
    {"num_accelerators", kDeepSpeed, "N", "As nproc_per_node"},
    {"min_elastic_nodes", kDeepSpeed, "N", "As the MIN of nnodes"},
    {"max_elastic_nodes", kDeepSpeed, "N", "As the MAX of nnodes"},
    {"ssh_port", kDeepSpeed, "PORT", "The hosts' port for ssh"},
    {"launcher_args", kDeepSpeed, "OPTIONS", "More options for ssh"},
    {"venv_script", kDeepSpeed, "FILE", "Sourced on each host first"},
    {"no_ssh", kDeepSpeed, "", "The same command is run on each host of the hostfile"},
    {"no_local_rank", kDeepSpeed, "", "Do not pass --local_rank=N to the program"},
    {"enable_each_rank_log", kDeepSpeed, "DIR", "As log_dir with redirects 3"},
    {"pass_local_rank", kOurs, "", "Pass --local_rank=N, as a line with DeepSpeed's flags does"},
    {"agents", kOurs, "HOST[:PORT],...", "Run on these standing agents"},
    {"secret_file", kOurs, "FILE", "The secret that the nodes share"},
    {"heartbeat_timeout", kOurs, "SECONDS", "Until a silent node is lost (default 10)"},
    {"step_timeout", kOurs, "SECONDS", "Until a rank that holds the engine up is hung (default 1800)"},
    {"save_seconds", kOurs, "SECONDS", "Between the engine's own saves; 0 for none (default 540)"},
    {"requeue", kOurs, "", "Requeue the Slurm job after a warning or preemption"},
    {"help", kOurs, "", "Print this", 'h'},

    {"monitor_interval", kTorchrun, "SECONDS"},
    {"start_method", kTorchrun, "NAME"},
    {"numa_binding", kTorchrun, "MODE"},
    {"logs_specs", kTorchrun, "NAME"},
    {"event_log_handler", kTorchrun, "NAME"},
    {"duplicate_stdout_filters", kTorchrun, "WORDS"},
    {"duplicate_stderr_filters", kTorchrun, "WORDS"},
    {"launcher", kDeepSpeed, "NAME"},
    {"no_ssh_check", kDeepSpeed},
    {"force_multi", kDeepSpeed},
    {"elastic_training", kDeepSpeed},
    {"save_pid", kDeepSpeed},
    {"bind_cores_to_rank", kDeepSpeed},
    {"bind_core_list", kDeepSpeed, "CORES"},
    {"log_level", kDeepSpeed, "LEVEL"},
    {"quiet", kDeepSpeed, "", "", 'q'},
};

std::string typed(const Flag& flag) { return fmt::format("--{}", flag.name); }

/// As with argparse, any beginning that no other flag has will do. torchrun's own come first, so that
/// what is short enough for it is short enough here.
Flag find_long_flag(const std::string& word) {
  std::string name = word.substr(2);
  std::ranges::replace(name, '-', '_');
  if (name == "autotuning")
    throw InputError("--autotuning is not supported; `shardrun plan` predicts memory");
  std::vector<const Flag*> begun;
  for (const Flag& flag : kFlags) {
    if (flag.name == name) return flag;
    if (flag.name.starts_with(name)) begun.push_back(&flag);
  }
  const auto is_torchruns = [](const Flag* flag) { return flag->from == kTorchrun || flag->from == kBoth; };
  if (std::ranges::count_if(begun, is_torchruns) == 1) return **std::ranges::find_if(begun, is_torchruns);
  if (begun.size() == 1) return *begun.front();
  if (begun.empty()) {
    std::vector<std::string> known = run_flag_names();
    for (std::string& flag : known) flag.erase(0, 2);
    const auto meant = close_match(name, known);
    throw InputError("unknown flag {}{} The program's own flags go after its name", word,
                     meant ? fmt::format("; did you mean --{}?", *meant) : ".");
  }
  std::vector<std::string> names(begun.size());
  std::ranges::transform(begun, names.begin(), [](const Flag* flag) { return typed(*flag); });
  throw InputError("{} could be any of {}", word, fmt::join(names, ", "));
}

Flag find_short_flag(const std::string& word) {
  const Flag* found = std::ranges::find(kFlags, word[1], &Flag::letter);
  if (found == std::end(kFlags)) throw InputError("unknown flag {}; `shardrun run --help` lists them", word);
  return *found;
}

/// Reads the flag at `next`, which moves past it and its value.
std::pair<Flag, std::string> take_flag(const std::vector<std::string>& words, std::size_t& next) {
  const std::string& word = words[next++];
  const bool is_long = word.starts_with("--");
  const std::size_t name_end = is_long ? std::min(word.find('='), word.size()) : 2;
  const Flag flag = is_long ? find_long_flag(word.substr(0, name_end)) : find_short_flag(word);
  if (name_end < word.size()) {
    if (flag.value.empty()) throw InputError("{} takes no value, but was given as {}", typed(flag), word);
    return {flag, word.substr(name_end + (word[name_end] == '=' ? 1 : 0))};
  }
  if (flag.value.empty()) return {flag, "1"};
  if (next == words.size() || (words[next].starts_with("--") && flag.name != "launcher_args")) {
    throw InputError("{} needs a value: {}", typed(flag), flag.value);
  }
  return {flag, words[next++]};
}

/// Kubeflow and others give torchrun its flags this way.
void take_defaults(RunArguments& arguments, const Environment& environment) {
  for (const Flag& flag : kFlags) {
    if (flag.from != kTorchrun && flag.from != kBoth) continue;
    std::string name = fmt::format("PET_{}", flag.name);
    for (char& letter : name) letter = static_cast<char>(std::toupper(letter));
    const std::string value = variable(environment, name);
    if (value.empty() || (flag.value.empty() && config::parse_boolean(value) == false)) continue;
    const bool taken = arguments.flags.emplace(flag.name, flag.value.empty() ? "1" : value).second;
    if (taken && flag.meaning.empty()) arguments.ignored.push_back(name);
  }
}

}  // namespace

RunArguments parse_run_arguments(const std::vector<std::string>& words, const Environment& environment) {
  RunArguments arguments;
  std::set<From> origins;
  std::size_t next = 0;
  while (next < words.size() && words[next].starts_with('-') && words[next].size() > 1) {
    if (words[next] == "--") {
      ++next;
      break;
    }
    const auto [flag, value] = take_flag(words, next);
    arguments.flags[std::string(flag.name)] = value;
    origins.insert(flag.from);
    if (flag.meaning.empty()) arguments.ignored.push_back(typed(flag));
  }
  arguments.program.assign(words.begin() + static_cast<std::ptrdiff_t>(next), words.end());
  arguments.is_deepspeed_line = origins.contains(kDeepSpeed) && !origins.contains(kTorchrun);
  take_defaults(arguments, environment);
  return arguments;
}

std::string run_flags_help() {
  std::string text;
  for (const Flag& flag : kFlags) {
    if (flag.meaning.empty()) continue;
    const std::string letter = flag.letter == '\0' ? "" : fmt::format("-{}, ", flag.letter);
    text +=
        fmt::format("  {:<34} {}\n", fmt::format("{}{} {}", letter, typed(flag), flag.value), flag.meaning);
  }
  return text;
}

std::vector<std::string> run_flag_names() {
  std::vector<std::string> names;
  for (const Flag& flag : kFlags) {
    if (!flag.meaning.empty()) names.push_back(typed(flag));
  }
  return names;
}

}  // namespace shardrun::launcher
