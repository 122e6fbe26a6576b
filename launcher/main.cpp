#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include <CLI/CLI.hpp>
#include <absl/log/globals.h>
#include <fmt/ranges.h>

#include "launcher/commands/agent.h"
#include "launcher/commands/remote.h"
#include "launcher/commands/train.h"
#include "launcher/output/console.h"
#include "launcher/run/program_job.h"
#include "launcher/sites/scontrol.h"
#include "launcher/sites/site.h"
#include "launcher/system/this_host.h"
#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/help.h"
#include "runtime/config/keys.h"

namespace shardrun::launcher {
namespace {

/// Who parses a command's arguments. For all but kCli11, CLI11 only holds the options for help and
/// completion.
enum class Parser { kCli11, kJob, kOwn };

struct Command {
  const char* name;
  Parser parser;
  const char* group;
  const char* purpose;
  const char* usage;
  const char* example;
  const char* details;
};

constexpr const char* kJobUsage = "[JOB.json] [--key value]...";
constexpr const char* kJobDetails =
    "It takes the job as train does, and `shardrun train --help` lists the keys.";
constexpr const char* kTargetDetails = "For host:port, put the job's token in SHARDRUN_TOKEN.";

constexpr const char* kPurpose =
    "Sharded training (ZeRO stages 0 to 3) that takes your DeepSpeed and Trainer settings";
constexpr Command kOverview{"COMMAND",
                            Parser::kCli11,
                            "",
                            kPurpose,
                            "[ARGUMENT]...",
                            "shardrun train configs/quickstart.json",
                            "`shardrun COMMAND --help` explains a command."};

constexpr Command kCommands[] = {
    {"train", Parser::kJob, "Train", "Train a model, or continue from the output folder's newest checkpoint",
     kJobUsage, "shardrun train job.json --nproc_per_node 2 --zero_stage 3",
     "JOB.json is one flat object with the Hugging Face Trainer's keys. Each key is also a flag "
     "(--learning_rate or --learning-rate), and flags win. Defaults are in brackets."},
    {"run", Parser::kOwn, "Train", "Start and supervise any program, with torchrun's environment",
     "[FLAG]... PROGRAM [ARGUMENT]...", "shardrun run --nproc_per_node 8 --log_dir out train.py --epochs 10",
     "PROGRAM is a Python script, or anything else that can be run. The flags are those of torchrun and "
     "deepspeed, with _ or -. Under srun, none is needed for addresses, ports or ranks. Defaults are in "
     "brackets."},
    {"export", Parser::kOwn, "Train", "Turn a sharded checkpoint into a Hugging Face folder",
     "CHECKPOINT OUT [OPTION]...", "shardrun export out/checkpoint-500 model --dtype bf16",
     "CHECKPOINT is a checkpoint-STEP folder, or an output folder for its newest good one. The command runs "
     "in one process, and needs no GPU."},
    {"plan", Parser::kJob, "Check first",
     "Check a job and predict its memory at each stage, without training",
     "[JOB.json] [--key value]... [OPTION]...", "shardrun plan job.json --world_size 64 --device_memory 80",
     kJobDetails},
    {"verify", Parser::kJob, "Check first",
     "Run a few steps sharded and unsharded, and compare the gradients", kJobUsage,
     "shardrun verify job.json --nproc_per_node 3 --zero_stage 3", kJobDetails},
    {"doctor", Parser::kOwn, "Check first",
     "Report versions and devices, and test the kernels and collectives", "[--json]",
     "shardrun doctor --json", ""},
    {"status", Parser::kCli11, "Watch and control", "Show the state of a running or finished job",
     "TARGET [OPTION]...", "shardrun status out --watch", kTargetDetails},
    {"logs", Parser::kCli11, "Watch and control", "Print the workers' output", "TARGET [OPTION]...",
     "shardrun logs out --rank 1 --tail 20", kTargetDetails},
    {"save", Parser::kCli11, "Watch and control", "Have a running job save a checkpoint",
     "TARGET [--no-wait]", "shardrun save out", kTargetDetails},
    {"stop", Parser::kCli11, "Watch and control", "Have a running job save a checkpoint and stop",
     "TARGET [--no-wait]", "shardrun stop out", kTargetDetails},
    {"agent", Parser::kCli11, "Set up", "Start and watch this node's workers, for job after job",
     "[OPTION]...", "shardrun agent --listen 10.0.0.7 --secret_file /etc/shardrun/secret", ""},
    {"completion", Parser::kCli11, "Set up", "Print the script that completes commands and flags", "SHELL",
     "source <(shardrun completion bash)",
     "The example lasts for one shell. To keep it, write the script to "
     "~/.local/share/bash-completion/completions/shardrun."},
};

const Command& command_named(const std::string& name) {
  const Command* found = std::ranges::find(kCommands, name, &Command::name);
  return found == std::end(kCommands) ? kOverview : *found;
}

std::string help_of(const CLI::App* app, const std::string& /*path*/, CLI::AppFormatMode /*mode*/) {
  const int width = terminal_columns();
  const Command& command = command_named(app->get_name());
  const std::string head =
      config::wrapped("Usage:   ", fmt::format("shardrun {} {}", command.name, command.usage), width) +
      config::wrapped("Example: ", command.example, width) + '\n' +
      config::wrapped("", fmt::format("{}. {}", command.purpose, command.details), width);
  if (app->get_name() == "train") return head + config::job_keys_help(width);
  if (app->get_name() == "run") return head + run_flags_help(width);
  std::vector<config::HelpRow> rows;
  for (const CLI::App* inner : app->get_subcommands({}))
    rows.push_back({inner->get_group(), inner->get_name(), "", inner->get_description()});
  std::vector<const CLI::Option*> options = app->get_options();
  std::ranges::stable_partition(options, [&](const CLI::Option* one) { return one != app->get_help_ptr(); });
  for (const CLI::Option* option : options) {
    const std::string names = option->get_name(/*positional=*/false, /*all_options=*/true);
    rows.push_back({"Arguments", names, option->get_option_text(), option->get_description()});
  }
  return head + config::help_table(rows, width);
}

/// The worker program parses these.
void add_worker_options(CLI::App& app) {
  CLI::App* plan = app.get_subcommand("plan");
  plan->add_option("--world_size", "Plan for N ranks in all. The default is what train would start here")
      ->option_text("N");
  plan->add_option("--device_memory", "Plan for GPUs of this size, which need not be in this host")
      ->option_text("GB");
  plan->add_option("--host_memory",
                   "The host memory of each rank. The default is an even share of this host's")
      ->option_text("GB");
  plan->add_flag("--json", "Print one JSON object");
  CLI::App* exporter = app.get_subcommand("export");
  exporter->add_option("--dtype", "fp32 (the default), bf16 or fp16")->option_text("TYPE");
  exporter->add_flag("--merge", "Fold a PEFT adapter into its base model");
  exporter->add_option("--base_model_name_or_path", "For --merge, the source of weights that were not saved")
      ->option_text("MODEL");
  exporter->add_flag("--overwrite_output_dir", "Replace another run's model in OUT");
  app.get_subcommand("doctor")->add_flag("--json", "Print one JSON object");
}

struct RemoteArguments {
  std::string target;
  StatusOptions status;
  LogsOptions logs;
  bool no_wait = false;
};

void add_remote_commands(CLI::App& app, RemoteArguments& given) {
  const auto add = [&](const char* name) {
    CLI::App* command = app.get_subcommand(name);
    command->add_option("TARGET", given.target, "The job's output folder, or host:port")->required();
    return command;
  };

  CLI::App* status = add("status");
  status->add_flag("--json", given.status.json, "Print one JSON object");
  status->add_flag("--watch", given.status.watch, "Repeat every second until the job ends");
  status->callback([&] { show_status(given.target, given.status); });

  CLI::App* logs = add("logs");
  logs->add_option("--rank", given.logs.rank, "Print only this rank's output")->option_text("N");
  logs->add_option("-n,--tail", given.logs.tail, "Print only the last N lines of each rank")
      ->option_text("N");
  logs->add_flag("-f,--follow", given.logs.follow, "Go on printing until the job ends");
  logs->callback([&] { show_logs(given.target, given.logs); });

  CLI::App* save = add("save");
  save->add_flag("--no-wait,--no_wait", given.no_wait, "Do not wait for the checkpoint");
  save->callback([&] { save_job(given.target, !given.no_wait); });

  CLI::App* stop = add("stop");
  stop->add_flag("--no-wait,--no_wait", given.no_wait, "Do not wait for the job to end");
  stop->callback([&] { stop_job(given.target, !given.no_wait); });
}

void add_agent_command(CLI::App& app, AgentArguments& given, ExitCode& code) {
  CLI::App* agent = app.get_subcommand("agent");
  const std::string where =
      fmt::format("Where to listen. The default is every interface, and port {}", kDaemonPort);
  CLI::Option* listen = agent->add_option("--listen", given.listen, where)->option_text("[HOST][:PORT]");
  agent->add_option("--secret_file,--secret-file", given.secret_file, "The secret that a caller must know")
      ->option_text("FILE");
  agent
      ->add_flag("--stdin", given.from_stdin,
                 "Do not listen, but serve the one job that standard input describes")
      ->excludes(listen);
  agent->callback([&] { code = run_agent(given); });
}

// {0} is the commands, and {1} a case for each with its flags. A word without a dash is completed as a file.
constexpr const char* kBashCompletion = R"sh(_shardrun() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} offered=
  if ((COMP_CWORD == 1)); then
    offered='{0} --help --version'
  elif [[ $word == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{1}    esac
  fi
  COMPREPLY=($(compgen -W "$offered" -- "$word"))
}}
complete -o default -F _shardrun shardrun
)sh";

constexpr const char* kZshCompletion = R"sh(#compdef shardrun
_shardrun() {{
  local offered=
  if ((CURRENT == 2)); then
    offered='{0} --help --version'
  elif [[ $words[CURRENT] == -* ]]; then
    case $words[2] in
{1}    esac
  else
    _files
    return
  fi
  compadd -- ${{=offered}}
}}
if [[ $funcstack[1] == _shardrun ]]; then _shardrun "$@"; else compdef _shardrun shardrun; fi
)sh";

std::vector<std::string> flags_of(const CLI::App& command) {
  const std::string& name = command.get_name();
  if (name == "run") return run_flag_names();
  std::vector<std::string> flags;
  for (const CLI::Option* option : command.get_options()) {
    if (!option->get_lnames().empty()) flags.push_back("--" + option->get_lnames().front());
  }
  if (command_named(name).parser != Parser::kJob) return flags;
  for (const config::Key& key : config::key_table().keys()) {
    if (key.is_listed_flag()) flags.push_back("--" + key.name);
  }
  return flags;
}

void add_completion_command(CLI::App& app, std::string& shell) {
  CLI::App* completion = app.get_subcommand("completion");
  completion->add_option("SHELL", shell, "bash or zsh")->required()->check(CLI::IsMember({"bash", "zsh"}));
  completion->callback([&] {
    std::vector<std::string> names;
    std::string cases;
    for (const CLI::App* command : app.get_subcommands({})) {
      names.push_back(command->get_name());
      cases += fmt::format("      {}) offered='{}' ;;\n", names.back(), fmt::join(flags_of(*command), " "));
    }
    fmt::print(fmt::runtime(shell == "zsh" ? kZshCompletion : kBashCompletion), fmt::join(names, " "), cases);
  });
}

/// What follows the name of run's program is that program's own.
bool asks_for_help(const std::string& command, const std::vector<std::string>& arguments) {
  if (command == "run") return parse_run_arguments(arguments, {}).has("help");
  return std::ranges::count(arguments, "--help") + std::ranges::count(arguments, "-h") > 0;
}

void report(const std::exception& error) { std::fprintf(stderr, "error: %s\n", error.what()); }

ExitCode pass_on(const std::string& command, const std::vector<std::string>& arguments) {
  try {
    if (command == "run")
      return supervise(make_program_job(parse_run_arguments(arguments, own_environment())));
    if (command == "train") return launch_job(protocol::Command::kTrain, arguments);
    if (command == "verify") return launch_job(protocol::Command::kVerify, arguments);
  } catch (const InputError& error) {
    report(error);
    raise_step_alarm(own_environment());
    return ExitCode::kBadInput;
  }
  hand_over_to_worker(command, arguments);
}

void check_is_command(const std::string& word) {
  std::vector<std::string> names;
  for (const Command& command : kCommands) names.emplace_back(command.name);
  if (word.starts_with('-') || std::ranges::count(names, word) > 0) return;
  std::string meant = close_match(word, names).value_or("");
  if (word.ends_with(".json")) meant = "train " + word;
  if (word.ends_with(".py")) meant = "run " + word;
  if (meant.empty()) throw InputError("'{}' is not a command; `shardrun --help` lists them", word);
  throw InputError("'{}' is not a command; did you mean '{}'? `shardrun --help` lists them", word, meant);
}

ExitCode run(std::vector<std::string> words) {
  CLI::App app("", "shardrun");
  app.formatter_fn(help_of);
  app.set_help_flag("-h,--help", "Print this help");
  app.set_version_flag("--version", "shardrun " SHARDRUN_VERSION, "Print the version");
  app.require_subcommand(1);
  for (const Command& command : kCommands)
    app.add_subcommand(command.name, command.purpose)->group(command.group);
  RemoteArguments remote;
  AgentArguments agent;
  std::string shell;
  ExitCode code = ExitCode::kSucceeded;
  add_worker_options(app);
  add_remote_commands(app, remote);
  add_agent_command(app, agent, code);
  add_completion_command(app, shell);
  if (words.empty()) {
    std::fputs(app.help().c_str(), stderr);
    return ExitCode::kBadInput;
  }

  const std::string command = words.front();
  check_is_command(command);
  if (command_named(command).parser != Parser::kCli11) {
    const std::vector<std::string> arguments(words.begin() + 1, words.end());
    if (!asks_for_help(command, arguments)) return pass_on(command, arguments);
    words = {command, "--help"};
  }
  try {
    std::ranges::reverse(words);
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    if (app.exit(error) != 0) return ExitCode::kBadInput;
  }
  return code;
}

}  // namespace
}  // namespace shardrun::launcher

int main(int argc, char** argv) {
  using shardrun::launcher::ExitCode;
  // gRPC would print a line for each failed handshake. GRPC_VERBOSITY still overrides this.
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kError);
  try {
    return static_cast<int>(shardrun::launcher::run({argv + 1, argv + argc}));
  } catch (const std::exception& error) {
    shardrun::launcher::report(error);
    const bool bad_input = dynamic_cast<const shardrun::InputError*>(&error) != nullptr;
    return static_cast<int>(bad_input ? ExitCode::kBadInput : ExitCode::kFailed);
  }
}
