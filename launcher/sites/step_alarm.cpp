#include "launcher/sites/step_alarm.h"

#include <chrono>
#include <csignal>
#include <cstdio>
#include <thread>

#include <fmt/format.h>
#include <unistd.h>

#include "launcher/sites/numbers.h"
#include "launcher/sites/slurm.h"

namespace shardrun::launcher {
namespace {

using namespace std::chrono_literals;

/// Time for the other tasks to start.
constexpr auto kGrace = 2s;
/// Mostly all tasks fail alike. They take turns, so that the first alarm spares the controller the rest.
constexpr auto kTurn = 250ms;
constexpr int kTurns = 16;

}  // namespace

void listen_for_step_alarm() {
  std::signal(SIGURG, [](int) { ::_exit(static_cast<int>(ExitCode::kBadInput)); });
}

void raise_step_alarm(const Environment& environment) {
  const std::optional<std::string> step = slurm_step(environment);
  if (!step || parse_count(variable(environment, "SLURM_STEP_NUM_TASKS")).value_or(1) < 2) return;
  const int task = parse_count(variable(environment, "SLURM_PROCID")).value_or(0);
  listen_for_step_alarm();
  std::this_thread::sleep_for(kGrace + (task % kTurns) * kTurn);
  fmt::print(stderr, "task {} on {} could not start\n", task, variable(environment, "SLURMD_NODENAME"));
  ask({"scancel", "--quiet", "--signal=URG", *step});
}

}  // namespace shardrun::launcher
