#pragma once

#include <csignal>
#include <string>
#include <vector>

#include "launcher/core/coordinator.h"

namespace shardrun::launcher {

inline JobPlan plan_for(int workers, int max_restarts, Timeouts timeouts = {}) {
  return {.slots = place_workers({.nproc_per_node = workers}, {{.host = "node7", .cores = 8}}),
          .max_restarts = max_restarts,
          .timeouts = timeouts};
}

/// Plays the agent, the workers and the clock for a Coordinator, and keeps its actions.
class SimulatedJob {
 public:
  explicit SimulatedJob(int workers, int max_restarts = 3, Timeouts timeouts = {})
      : beats(workers), beating(workers), core(plan_for(workers, max_restarts, timeouts)) {
    send(AgentJoined{0});
  }

  void send(const Event& event) {
    for (Action& action : core.handle(event, now)) actions.push_back(std::move(action));
  }

  int generation() const { return all<StartGeneration>().back().generation; }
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
  Actions actions;
  Coordinator core;
};

}  // namespace shardrun::launcher
