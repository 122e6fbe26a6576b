#pragma once

#include <csignal>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "launcher/core/coordinator.h"

namespace shardrun::launcher {

inline constexpr int kRowsPerRank = 4;

/// `workers` is for each node.
inline JobPlan plan_for(int workers, int max_restarts, Timeouts timeouts = {}, Membership membership = {}) {
  return {.launch = {.nproc_per_node = workers,
                     .max_restarts = max_restarts,
                     .heartbeat_timeout_seconds = timeouts.heartbeat.count(),
                     .step_timeout_seconds = timeouts.step.count()},
          .membership = std::move(membership),
          .size = [](std::int64_t world_size) { return Sizing{kRowsPerRank * world_size}; }};
}

/// Agent 0 is the coordinator's own, on node7; agent 1 is on node8, and so on.
inline AgentJoined arrival_of(int agent, bool runs_program = false) {
  return {agent,
          {.node = {.host = "node" + std::to_string(7 + agent), .cores = 8},
           .node_rank = agent,
           .runs_program = runs_program,
           .remote = agent != 0}};
}

/// Plays the agents, the workers and the clock for a Coordinator, and keeps its actions.
class SimulatedJob {
 public:
  explicit SimulatedJob(int workers, int max_restarts = 3, Timeouts timeouts = {})
      : SimulatedJob(plan_for(workers, max_restarts, timeouts)) {
    send(arrival_of(0));
  }

  /// No agent has come yet.
  explicit SimulatedJob(JobPlan plan) : core(std::move(plan)) {}

  void send(const Event& event) {
    std::vector<AgentChecked> answers;
    for (Action& action : core.handle(event, now)) {
      if (const auto* start = std::get_if<StartGeneration>(&action)) {
        generation_ = start->generation;
        beats.assign(start->slots.size(), {});
        beating.assign(start->slots.size(), false);
      }
      const auto* check = std::get_if<CheckNode>(&action);
      if (check != nullptr && !mute.contains(check->agent))
        answers.push_back({check->agent, check->round, findings[check->agent]});
      actions.push_back(std::move(action));
    }
    for (const AgentChecked& answer : answers) send(answer);
  }

  /// -1 before the first.
  int generation() const { return generation_; }
  void from(int rank, const decltype(WorkerEvent::what)& what) {
    send(WorkerEvent{generation(), rank, what});
  }
  void report(int rank, const protocol::Report& report) { from(rank, report); }

  void join(int rank) {
    from(rank, Spawned{1000 + rank});
    from(rank, Joined{});
    beats[rank] = {};
    beating[rank] = true;
  }

  void join_all() {
    for (int rank = 0; rank < std::ssize(beats); ++rank) join(rank);
  }

  /// A new generation joins, and trains from `first` to `last`.
  void train(std::int64_t first, std::int64_t last) {
    join_all();
    report(0, protocol::TrainingBegan{first - 1, 100});
    for (std::int64_t step = first; step <= last; ++step) finish_step(step);
  }

  void finish_step(std::int64_t step) {
    for (int rank = 0; rank < std::ssize(beats); ++rank) {
      beats[rank].position = {protocol::Phase::kForward, step + 1};
      ++beats[rank].rounds;
      report(rank, beats[rank]);
    }
    report(0, protocol::StepMetrics{.step = step});
  }

  /// The ranks that are `beating` repeat their last heartbeat.
  void pass(double seconds) {
    for (const Seconds end = now + Seconds(seconds); now < end;) {
      now += Seconds(0.25);
      for (int rank = 0; rank < std::ssize(beats); ++rank) {
        if (beating[rank]) report(rank, beats[rank]);
      }
      send(Tick{});
    }
  }

  void exit(int rank, protocol::Exit exit) {
    beating[rank] = false;
    if (exit.position.step == 0) exit.position = beats[rank].position;
    from(rank, exit);
  }

  /// The agent has carried out KillWorkers.
  void reap() {
    const int dying = generation();
    for (int rank = 0; rank < std::ssize(beats) && generation() == dying; ++rank)
      exit(rank, {.signal = SIGKILL});
  }

  void finish_all(protocol::Outcome outcome) {
    const auto ranks = std::ssize(beats);
    for (int rank = 0; rank < ranks; ++rank) report(rank, protocol::Finished{outcome, {{"rank", rank}}});
    for (int rank = 0; rank < ranks; ++rank) exit(rank, {});
  }

  template <typename T>
  std::vector<T> all() const {
    std::vector<T> found;
    for (const Action& action : actions) {
      if (const T* content = std::get_if<T>(&action)) found.push_back(*content);
    }
    return found;
  }

  std::optional<ExitCode> exit_code() const {
    const std::vector<EndJob> ends = all<EndJob>();
    return ends.empty() ? std::nullopt : std::optional(ends.back().code);
  }

  std::string console() const {
    std::string text;
    for (const Say& say : all<Say>()) text += say.line + '\n';
    return text;
  }

  std::vector<protocol::Fault> faults() const { return core.status().faults; }

  Seconds now{0};
  std::vector<protocol::Heartbeat> beats;
  std::vector<bool> beating;
  /// By agent: what it finds in a preflight, and whether it never answers.
  std::map<int, std::vector<protocol::Finding>> findings;
  std::set<int> mute;
  Actions actions;
  Coordinator core;

 private:
  int generation_ = -1;
};

}  // namespace shardrun::launcher
