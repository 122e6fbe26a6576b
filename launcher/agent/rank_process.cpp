#include "launcher/agent/rank_process.h"

#include <chrono>
#include <cstdlib>

#include <fmt/chrono.h>

#include "launcher/agent/program.h"
#include "launcher/output/console.h"
#include "launcher/output/own_files.h"
#include "launcher/system/network.h"
#include "proto/worker_process.h"

namespace shardrun::launcher {
namespace {

std::string banner(const RankContext& context, const Place& place) {
  const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  return fmt::format("--- {:%F %T} UTC: rank {} starts on {}, generation {}\n", now, place.rank,
                     context.agent.application.node.host, place.generation);
}

/// Sends a program's output to its rank's log, and what `echo` selects to a console.
OutputPump::Sink relay(const RankContext& context, int rank, const Echo& echo) {
  return [rank, echo, ship = context.ship, has_console = context.agent.has_console,
          out = LinePrefixer(echo.prefix),
          err = LinePrefixer(echo.prefix)](int stream, std::string_view bytes) mutable {
    protocol::Output output{.rank = rank, .log = std::string(bytes)};
    if (stream == STDOUT_FILENO && echo.out) output.out = out.take(bytes);
    if (stream == STDERR_FILENO && echo.err) output.err = err.take(bytes);
    if (has_console) {
      print_now(stdout, std::exchange(output.out, {}));
      print_now(stderr, std::exchange(output.err, {}));
    }
    ship(output);
  };
}

WorkerProcess::Options program_process(const RankContext& context, const Place& place) {
  Process process = describe_process(*context.agent.program, place);
  process.environment[protocol::kProgramVariable] = "1";
  process.environment[protocol::kAgentVariable] = std::to_string(::getpid());
  context.ship({.rank = place.rank, .log = banner(context, place)});
  return {.command = process.command,
          .environment = process.environment,
          .on_output = relay(context, place.rank, process.echo),
          .input = context.agent.has_console ? std::nullopt : std::optional<std::string>("")};
}

WorkerProcess::Options worker_process(const RankContext& context, const Place& place) {
  WorkerProcess::Options process{
      .command = {context.agent.worker_program, "job"},
      // The count already follows a valid setting of the user's; OpenMP runs wild on a malformed one.
      .environment = {{"OMP_NUM_THREADS", std::to_string(place.threads)}},
      .log = log_file(context.log_folder, place.rank),
      .banner = banner(context, place)};
  // Left alone, NCCL takes the first interface that it finds, which may lead nowhere.
  if (std::getenv("NCCL_SOCKET_IFNAME") == nullptr && !is_loopback(place.address)) {
    if (const std::string name = interface_of(place.address); !name.empty())
      process.environment["NCCL_SOCKET_IFNAME"] = "=" + name;
  }
  return process;
}

}  // namespace

WorkerProcess::Options rank_process(const RankContext& context, const Place& place) {
  WorkerProcess::Options process =
      context.agent.program ? program_process(context, place) : worker_process(context, place);
  process.environment[protocol::kAddressVariable] = context.coordinator;
  process.environment[protocol::kTokenVariable] = context.token;
  process.environment[protocol::kGenerationVariable] = std::to_string(place.generation);
  process.environment[protocol::kRankVariable] = std::to_string(place.rank);
  return process;
}

}  // namespace shardrun::launcher
