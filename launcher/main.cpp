#include <algorithm>
#include <cstdio>
#include <span>
#include <string>
#include <vector>

#include <CLI/CLI.hpp>

#include "launcher/commands/remote.h"
#include "launcher/commands/train.h"
#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/config/resolve.h"

namespace shardrun::launcher {
namespace {

/// A command whose arguments are for another parser. CLI11 only prints its help.
struct PassingCommand {
  const char* name;
  const char* purpose;
  const char* usage;
  const char* details;
  const char* example;
};

constexpr const char* kJobUsage = "[JOB.json] [--key value]...";
constexpr const char* kJobDetails =
    "JOB.json is one flat object with the Hugging Face Trainer's keys. Each key is also a flag\n"
    "(--learning_rate or --learning-rate), and flags win.\n";
constexpr const char* kPlanDetails =
    "It takes the job as train does, and also:\n"
    "  --world_size N      Plan for N ranks in all (default: what train would start here)\n"
    "  --device_memory GB  Plan for GPUs of this size, which need not be in this host\n"
    "  --host_memory GB    The host memory of each rank (default: an even share of this host's)\n"
    "  --json              Print one JSON object\n";

constexpr PassingCommand kPassingCommands[] = {
    {"train", "Train a model, or continue from the output folder's newest checkpoint", kJobUsage, kJobDetails,
     "job.json --nproc_per_node 2 --zero_stage 3 --output_dir out"},
    {"plan", "Check a job and predict its memory at each stage, without training",
     "[JOB.json] [--key value]... [OPTIONS]", kPlanDetails, "job.json --world_size 64 --device_memory 80"},
    {"verify", "Run a few steps sharded and unsharded, and compare the gradients", kJobUsage, kJobDetails,
     "job.json --nproc_per_node 3 --zero_stage 3"},
    {"export", "Turn a sharded checkpoint into a Hugging Face folder", "CHECKPOINT OUT [--dtype D]",
     "CHECKPOINT is a checkpoint-STEP folder, or an output folder for its newest good one.\n"
     "D is fp32 (the default), bf16 or fp16. It runs in one process, and needs no GPU.\n",
     "out/checkpoint-500 model --dtype bf16"},
    {"doctor", "Report versions and devices, and test the kernels and collectives", "[--json]", "", "--json"},
};

void add_passing_commands(CLI::App& app) {
  for (const PassingCommand& command : kPassingCommands) {
    app.add_subcommand(command.name, command.purpose)
        ->allow_extras()
        ->usage(fmt::format("Usage: shardrun {} {}", command.name, command.usage))
        ->footer(fmt::format("{}Example: shardrun {} {}", command.details, command.name, command.example));
  }
  CLI::App* train = app.get_subcommand("train");
  train->footer([] { return "Keys:\n" + config::job_keys_help(); });
}

struct RemoteArguments {
  std::string target;
  StatusOptions status;
  LogsOptions logs;
  bool no_wait = false;
};

void add_remote_commands(CLI::App& app, RemoteArguments& given) {
  const auto add = [&](const char* name, const char* purpose, const char* example) {
    CLI::App* command = app.add_subcommand(name, purpose);
    command->add_option("TARGET", given.target, "The job's output folder, or host:port")->required();
    return command->footer(fmt::format("Example: shardrun {} {}", name, example));
  };

  CLI::App* status = add("status", "Show the state of a running or finished job", "out --watch");
  status->add_flag("--json", given.status.json, "Print one JSON object");
  status->add_flag("--watch", given.status.watch, "Repeat every second until the job ends");
  status->callback([&] { show_status(given.target, given.status); });

  CLI::App* logs = add("logs", "Print the workers' output", "out --rank 1 --tail 20");
  logs->add_option("--rank", given.logs.rank, "Only this rank");
  logs->add_option("-n,--tail", given.logs.tail, "Only this many last lines of each rank");
  logs->add_flag("-f,--follow", given.logs.follow, "Go on printing until the job ends");
  logs->callback([&] { show_logs(given.target, given.logs); });

  CLI::App* save = add("save", "Have a running job save a checkpoint", "out");
  save->add_flag("--no-wait,--no_wait", given.no_wait, "Do not wait for the checkpoint");
  save->callback([&] { save_job(given.target, !given.no_wait); });

  CLI::App* stop = add("stop", "Have a running job save a checkpoint and stop", "out");
  stop->add_flag("--no-wait,--no_wait", given.no_wait, "Do not wait for the job to end");
  stop->callback([&] { stop_job(given.target, !given.no_wait); });
}

ExitCode pass_on(const std::string& command, const std::vector<std::string>& arguments) {
  if (command == "train") return launch_job(protocol::Command::kTrain, arguments);
  if (command == "verify") return launch_job(protocol::Command::kVerify, arguments);
  hand_over_to_worker(command, arguments);
}

void check_is_command(CLI::App& app, const std::string& word) {
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
  if (word.starts_with('-') || std::ranges::count(names, word) > 0) return;
  throw InputError("'{}' is not a command; did you mean '{}'? `shardrun --help` lists them", word,
                   word.ends_with(".json") ? "train " + word : nearest(word, names));
}

ExitCode run(std::vector<std::string> words) {
  CLI::App app("Sharded training (ZeRO stages 0 to 3) that takes your DeepSpeed and Trainer settings",
               "shardrun");
  app.set_version_flag("--version", "shardrun " SHARDRUN_VERSION);
  app.footer("Example: shardrun train configs/quickstart.json");
  app.get_formatter()->enable_footer_formatting(false);
  app.require_subcommand(1);
  RemoteArguments remote;
  add_passing_commands(app);
  add_remote_commands(app, remote);
  if (words.empty()) {
    std::fputs(app.help().c_str(), stderr);
    return ExitCode::kBadInput;
  }

  const std::string command = words.front();
  check_is_command(app, command);
  if (std::ranges::count(kPassingCommands, command, &PassingCommand::name) > 0) {
    const bool help = std::ranges::count(words, "--help") + std::ranges::count(words, "-h") > 0;
    if (!help) return pass_on(command, {words.begin() + 1, words.end()});
    words = {command, "--help"};
  }
  try {
    std::ranges::reverse(words);
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    if (app.exit(error) != 0) return ExitCode::kBadInput;
  }
  return ExitCode::kSucceeded;
}

}  // namespace
}  // namespace shardrun::launcher

int main(int argc, char** argv) {
  using shardrun::launcher::ExitCode;
  try {
    return static_cast<int>(shardrun::launcher::run({argv + 1, argv + argc}));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    const bool bad_input = dynamic_cast<const shardrun::InputError*>(&error) != nullptr;
    return static_cast<int>(bad_input ? ExitCode::kBadInput : ExitCode::kFailed);
  }
}
