#include "launcher/run/flags.h"

#include <algorithm>
#include <cctype>
#include <set>

#include <fmt/ranges.h>

#include "launcher/run/accelerate_settings.h"
#include "launcher/system/this_host.h"
#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/help.h"
#include "runtime/config/syntax.h"

namespace shardrun::launcher {
namespace {

/// kBoth is also for torchrun's flags of supervision, which say nothing of what the program was written for.
enum class From { kTorchrun, kDeepSpeed, kAccelerate, kBoth, kOurs };
using enum From;

struct Flag {
  std::string name;
  From from;
  /// What the help calls its value; empty for a switch.
  std::string value;
  /// Empty for a flag that is taken but has no effect.
  std::string meaning;
  char letter = '\0';
  /// Empty for a flag that the help leaves out.
  std::string heading;
};

/// A row without a meaning names job keys, divided by spaces, and the key table says the rest about them.
const std::vector<std::pair<std::string, std::vector<Flag>>> kGroups = {
    {"Flags that most jobs need",
     {{"nproc_per_node", kTorchrun, "N", "Processes on each node: a number, gpu, cpu or auto"},
      {"log_dir", kBoth, "DIR", "The job's folder, for each rank's log and the status"},
      {"max_restarts", kBoth, "N", "Restarts of all processes before the job fails [0]"},
      {"engine", kOurs, "NAME",
       "What `import deepspeed` gives: shardrun, installed, or auto, which is shardrun unless DeepSpeed is "
       "installed [auto]"},
      {"help", kOurs, "", "Print this help", 'h'}}},
    {"The program",
     {{"module", kBoth, "", "PROGRAM is a Python module", 'm'},
      {"no_python", kBoth, "", "Run PROGRAM itself, whatever its name"},
      {"run_path", kTorchrun, "", "Run PROGRAM with Python, whatever its name"},
      {"role", kTorchrun, "NAME", "The program's ROLE_NAME"},
      {"virtual_local_rank", kTorchrun, "", "Each process sees only its own GPU, and has LOCAL_RANK 0"},
      {"no_local_rank", kDeepSpeed, "", "Do not pass --local_rank=N to the program"},
      {"pass_local_rank", kOurs, "", "Pass --local_rank=N, as a line with DeepSpeed's flags does"},
      {"like_deepspeed", kDeepSpeed, "", "Take DeepSpeed's defaults, even without any of its flags"}}},
    {"The console",
     {{"redirects", kBoth, "STREAMS", "Keep these off it: 1 stdout, 2 stderr, 3 both, or 0:1,1:3 by rank",
       'r'},
      {"tee", kBoth, "STREAMS", "Show these on it, after the role and the local rank", 't'},
      {"local_ranks_filter", kBoth, "N,...", "Show only these local ranks on it"},
      {"enable_each_rank_log", kDeepSpeed, "DIR", "The same as --log_dir DIR --redirects 3"}}},
    {"Signals, faults and saves",
     {{"shutdown_timeout", kBoth, "SECONDS", "The time between a signal and SIGKILL [30]"},
      {"signals_to_handle", kBoth, "SIGNAL,...", "More signals that are passed on and stop the job"},
      {"heartbeat_timeout", kOurs, "SECONDS", "The time until a silent node counts as lost [10]"},
      {"step_timeout", kOurs, "SECONDS", "The time until a rank that holds up the engine is hung [1800]"},
      {"save_seconds", kOurs, "SECONDS", "The time between the engine's own saves. 0 is never [540]"},
      {"requeue", kOurs, "", "Requeue the Slurm job after a warning or preemption"}}},
    {"Several nodes",
     {{"nnodes standalone local_addr rdzv_endpoint rdzv_id", kTorchrun},
      {"rdzv_backend", kTorchrun, "NAME", "static, or c10d for nodes without a --node_rank"},
      {"rdzv_conf", kTorchrun, "KEY=VALUE,...", "Sets is_host, timeout, join_timeout or last_call_timeout"},
      {"node_rank master_addr", kBoth},
      {"master_port", kBoth, "PORT", "The rendezvous port, or else the program's MASTER_PORT"},
      {"secret_file", kOurs}}},
    {"Starting other hosts",
     {{"hostfile", kDeepSpeed, "", "", 'H'},
      {"include", kDeepSpeed, "", "", 'i'},
      {"exclude", kDeepSpeed, "", "", 'e'},
      {"ssh_port launcher_args venv_script no_ssh", kDeepSpeed},
      {"agents", kOurs}}},
    {"In place of accelerate launch",
     {{"config_file", kAccelerate, "FILE", "A file from `accelerate config`. Each of its keys is a flag too"},
      {"num_processes", kAccelerate, "N", "Processes on all nodes together"},
      {"mixed_precision", kAccelerate, "TYPE", "no, fp16 or bf16"},
      {"use_deepspeed", kAccelerate, "", "Have Accelerate shard the model, as --zero_stage and others say"},
      {"use_fsdp", kAccelerate, "", "Have Accelerate use PyTorch's FSDP"},
      {"multi_gpu", kAccelerate, "", "Have Accelerate use PyTorch's DDP on GPUs"},
      {"cpu", kAccelerate, "", "Have Accelerate use PyTorch's DDP on CPUs"}}},
    {"DeepSpeed's names for other flags",
     {{"num_nodes num_gpus num_accelerators min_elastic_nodes max_elastic_nodes", kDeepSpeed}}},
    {"Without an effect",
     {{"monitor_interval start_method numa_binding logs_specs event_log_handler", kTorchrun},
      {"duplicate_stdout_filters duplicate_stderr_filters", kTorchrun},
      {"launcher no_ssh_check force_multi elastic_training save_pid log_level", kDeepSpeed},
      {"bind_cores_to_rank bind_core_list", kDeepSpeed},
      {"quiet", kDeepSpeed, "", "", 'q'}}}};

std::vector<Flag> all_flags() {
  std::vector<Flag> flags;
  for (const auto& [heading, rows] : kGroups) {
    for (const Flag& row : rows) {
      for (const std::string& name : config::split(row.name)) {
        Flag& flag = flags.emplace_back(Flag{name, row.from, row.value, row.meaning, row.letter, heading});
        if (!row.meaning.empty()) continue;
        const config::Key& key = *config::key_table().find(name);
        flag.value = config::placeholder(key.type);
        if (key.is_listed_flag())
          flag.meaning = key.name == name ? config::help_text(key) : "The same as --" + key.name;
      }
    }
  }
  for (const AccelerateKey& key : accelerate_keys()) {
    if (key.is_only_in_files() || std::ranges::count(flags, key.name, &Flag::name) > 0) continue;
    flags.push_back(
        {key.name, kAccelerate, key.values == "SWITCH" ? "" : "VALUE", "As in Accelerate's file"});
  }
  return flags;
}

const std::vector<Flag>& known_flags() {
  static const std::vector<Flag> flags = all_flags();
  return flags;
}

bool is_listed(const Flag& flag) { return !flag.meaning.empty() && !flag.heading.empty(); }

std::string typed(const Flag& flag) { return fmt::format("--{}", flag.name); }

/// These would otherwise make a beginning ambiguous that torchrun or deepspeed takes.
bool can_be_shortened(const Flag& flag) {
  return flag.from != kAccelerate && flag.name != "engine" && flag.name != "like_deepspeed";
}

/// As with argparse, any beginning that no other flag has will do. torchrun's own come first, so that
/// what is short enough for it is short enough here.
Flag find_long_flag(const std::string& word) {
  std::string name = word.substr(2);
  std::ranges::replace(name, '-', '_');
  if (name == "autotuning")
    throw InputError("--autotuning is not supported; `shardrun plan` predicts memory");
  std::vector<const Flag*> begun;
  for (const Flag& flag : known_flags()) {
    if (flag.name == name) return flag;
    if (flag.name.starts_with(name) && can_be_shortened(flag)) begun.push_back(&flag);
  }
  const auto is_torchruns = [](const Flag* flag) { return flag->from == kTorchrun || flag->from == kBoth; };
  if (std::ranges::count_if(begun, is_torchruns) == 1) return **std::ranges::find_if(begun, is_torchruns);
  if (begun.size() == 1) return *begun.front();
  if (begun.empty()) {
    std::vector<std::string> known;
    for (const Flag& flag : known_flags()) {
      if (!flag.meaning.empty()) known.push_back(flag.name);
    }
    const auto meant = close_match(name, known);
    throw InputError("unknown flag {}{} The program's own flags go after its name", word,
                     meant ? fmt::format("; did you mean --{}?", *meant) : ".");
  }
  std::vector<std::string> names(begun.size());
  std::ranges::transform(begun, names.begin(), [](const Flag* flag) { return typed(*flag); });
  throw InputError("{} could be any of {}", word, fmt::join(names, ", "));
}

Flag find_short_flag(const std::string& word) {
  const auto found = std::ranges::find(known_flags(), word[1], &Flag::letter);
  if (found == known_flags().end())
    throw InputError("unknown flag {}; `shardrun run --help` lists them", word);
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
  for (const Flag& flag : known_flags()) {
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
    if (const AccelerateKey* key = flag.from == kAccelerate ? find_accelerate_key(flag.name) : nullptr) {
      arguments.accelerate[flag.name] = checked_value(*key, value, typed(flag));
    } else {
      arguments.flags[flag.name] = value;
    }
    origins.insert(flag.from);
    if (flag.meaning.empty()) arguments.ignored.push_back(typed(flag));
  }
  arguments.program.assign(words.begin() + static_cast<std::ptrdiff_t>(next), words.end());
  arguments.is_accelerate_line = origins.contains(kAccelerate);
  arguments.is_deepspeed_line =
      origins.contains(kDeepSpeed) && !origins.contains(kTorchrun) && !arguments.is_accelerate_line;
  take_defaults(arguments, environment);
  return arguments;
}

std::string run_flags_help(int width) {
  std::vector<config::HelpRow> rows;
  for (const Flag& flag : known_flags()) {
    if (!is_listed(flag)) continue;
    const std::string letter = flag.letter == '\0' ? "" : fmt::format("-{},", flag.letter);
    rows.push_back({flag.heading, letter + typed(flag), flag.value, flag.meaning});
  }
  return config::help_table(rows, width);
}

std::vector<std::string> run_flag_names() {
  std::vector<std::string> names;
  for (const Flag& flag : known_flags()) {
    if (is_listed(flag)) names.push_back(typed(flag));
  }
  return names;
}

}  // namespace shardrun::launcher
