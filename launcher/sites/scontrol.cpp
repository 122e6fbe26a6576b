#include "launcher/sites/scontrol.h"

#include <chrono>
#include <csignal>
#include <cstdio>
#include <thread>

#include <fmt/format.h>
#include <unistd.h>

#include "launcher/sites/numbers.h"
#include "launcher/sites/slurm.h"
#include "proto/worker_process.h"
#include "runtime/config/keys.h"

namespace shardrun::launcher {
namespace {

using namespace std::chrono_literals;

/// Time for the other tasks to start.
constexpr auto kAlarmGrace = 2s;
/// Mostly all tasks fail alike. They take turns, so that the first alarm spares the controller the rest.
constexpr auto kAlarmTurn = 250ms;
constexpr int kAlarmTurns = 16;

/// The number of an array's last task is also that of the whole array.
std::string own_job(const Environment& environment) {
  const std::string array = variable(environment, "SLURM_ARRAY_JOB_ID");
  return array.empty() ? slurm_job(environment) : array + '_' + variable(environment, "SLURM_ARRAY_TASK_ID");
}

bool was_preempted(const SlurmFields& job) {
  const std::string time = variable(job, "PreemptTime");
  return variable(job, "JobState") == "PREEMPTED" || (!time.empty() && time != "None");
}

void say(const std::string& line) { std::fputs((line + '\n').c_str(), stderr); }

}  // namespace

SlurmFields describe_in_slurm(const std::string& kind, const std::string& name) {
  const Answer answer = ask({"scontrol", "show", kind, name});
  SlurmFields fields;
  for (const std::string& word : config::split(answer.succeeded ? answer.text : "", " \n")) {
    const std::size_t equals = word.find('=');
    if (equals != std::string::npos) fields.emplace(word.substr(0, equals), word.substr(equals + 1));
  }
  return fields;
}

bool needs_requeue(const SlurmFields& job, int restarts) {
  // Slurm has requeued it already.
  if (parse_count(variable(job, "Restarts")).value_or(0) > restarts) return false;
  const std::string state = variable(job, "JobState");
  if (state == "RUNNING" || state == "TIMEOUT" || state == "PREEMPTED") return true;
  return state == "COMPLETING" && (was_preempted(job) || variable(job, "Reason") == "TimeLimit");
}

void requeue_if_interrupted(const Ending& ending, const Environment& environment) {
  const bool by_slurm = ending.stop_signal == SIGTERM || protocol::is_warning(ending.stop_signal);
  if (ending.code != ExitCode::kStopped || !by_slurm) return;
  const std::string job = own_job(environment);
  const SlurmFields fields = describe_in_slurm("job", job);
  const int restarts = parse_count(variable(environment, "SLURM_RESTART_COUNT")).value_or(0);
  // Where Slurm does not say what state the job is in, requeueing it loses no work.
  const bool known = fields.contains("JobState");
  if (known && !needs_requeue(fields, restarts)) return;
  if (known && ending.stood_still && restarts > 0 && !was_preempted(fields)) {
    say(fmt::format(
        "Slurm job {} is not requeued again, since it was stopped before it finished a step; give it "
        "a time limit well above its warning's (--signal) and its start-up",
        job));
    return;
  }
  const Answer answer = ask({"scontrol", "requeue", job});
  say(answer.succeeded ? fmt::format("requeued Slurm job {}", job)
                       : fmt::format("could not requeue Slurm job {}: {}", job, answer.text));
}

void listen_for_step_alarm() {
  std::signal(SIGURG, [](int) { ::_exit(static_cast<int>(ExitCode::kBadInput)); });
}

void raise_step_alarm(const Environment& environment) {
  const std::optional<std::string> step = slurm_step(environment);
  if (!step || parse_count(variable(environment, "SLURM_STEP_NUM_TASKS")).value_or(1) < 2) return;
  const int task = parse_count(variable(environment, "SLURM_PROCID")).value_or(0);
  listen_for_step_alarm();
  std::this_thread::sleep_for(kAlarmGrace + (task % kAlarmTurns) * kAlarmTurn);
  fmt::print(stderr, "task {} on {} could not start\n", task, variable(environment, "SLURMD_NODENAME"));
  ask({"scancel", "--quiet", "--signal=URG", *step});
}

}  // namespace shardrun::launcher
