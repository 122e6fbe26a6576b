#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/core/actions.h"
#include "launcher/core/events.h"
#include "launcher/core/placement.h"
#include "launcher/core/preflight.h"
#include "launcher/core/roster.h"
#include "launcher/core/stragglers.h"
#include "launcher/core/watchdog.h"
#include "proto/job_status.h"

namespace shardrun::launcher {

/// What follows from the world size with which a job starts.
struct Sizing {
  std::int64_t global_batch = 0;
  /// For the console.
  std::vector<std::string> notes;
};

struct JobPlan {
  /// The part of the assignment that all ranks and generations share.
  protocol::Assignment shared;
  config::LaunchConfig launch;
  Membership membership;
  /// Asked once, if it is set. It has no effects, and may throw InputError.
  std::function<Sizing(int world_size)> size;
  /// How long a program has to end once it is asked to.
  Seconds shutdown{30};

  Timeouts timeouts() const {
    return {.heartbeat = Seconds(launch.heartbeat_timeout_seconds),
            .step = Seconds(launch.step_timeout_seconds)};
  }
};

/// Every decision about a job. It owns no socket, thread, file or clock.
class Coordinator {
 public:
  explicit Coordinator(JobPlan plan);

  /// `time` counts from any fixed moment. A Tick is due every Timeouts::tick_interval().
  Actions handle(const Event& event, Seconds time);

  /// Whether a worker's Joined would be answered with an assignment.
  bool admits(int generation, int rank) const;

  /// Without what only the adapter knows: the folder, the address and the skipped steps.
  protocol::JobStatus status() const;

 private:
  enum class Stage {
    /// No workers run, until enough nodes have joined and passed their preflight.
    kGathering,
    kWorking,
    /// Ranks have lost a peer. That is a consequence, and the cause should be heard of soon.
    kAwaitingCause,
    /// All have finished, and get a moment to exit by themselves.
    kLeaving,
    /// The workers have been killed. What comes next waits until they are gone, so that two
    /// generations never write to the output folder at once.
    kClearing,
    kEnded,
  };

  /// A node that was found unfit before the start. The job ends, but first gives the nodes that were started
  /// with it a moment to come, since they would otherwise wait for it until join_timeout.
  struct FalseStart {
    std::string cause;
    Seconds deadline{0};
    int refused = 0;
  };

  struct Pause {
    Seconds length{0};
    Seconds ended_at{0};
  };

  /// What is forgotten at a restart.
  struct Generation {
    int number = 0;
    /// Both are indexed by rank.
    std::vector<Slot> slots;
    Workers workers;
    Seconds moved_at{0};
    /// The longest that training has stood still and then gone on.
    Seconds longest_standstill{0};
    bool training_began = false;
    protocol::Requests requests;
    /// Whether a program trains on the engine, and whether that can save when it is asked to.
    bool on_engine = false;
    bool can_save = false;
    /// When a program last finished a step, and the longest that one has taken.
    Seconds stepped_at{0};
    Seconds longest_step{0};
    std::vector<int> waiting_for;
    bool warned = false;
    StragglerWatch stragglers;
    /// During kAwaitingCause, the best explanation so far.
    std::optional<protocol::Fault> fault;
    /// It is ending so that nodes can come or go.
    bool regrouping = false;
    /// The last signal that its workers were sent.
    int signal = 0;
    /// Nodes have been dismissed because their workers outlasted SIGKILL.
    bool evicted = false;
    protocol::Results results;
  };

  void on(const Tick&);
  void on(const WorkerEvent& event);
  void on(const CoordinatorFailed& failed);

  void on(WorkerState& worker, const Spawned& spawned);
  void on(WorkerState& worker, const Suspended& suspended);
  void on(WorkerState& worker, const protocol::Exit& exit);
  void on(WorkerState& worker, const Joined&);
  void on(WorkerState& worker, const Left&);
  void on(WorkerState& worker, const protocol::Report& report);

  void hear(WorkerState& worker, const protocol::Heartbeat& beat);
  void hear(WorkerState& worker, const protocol::Note& note);
  void hear(WorkerState& worker, const protocol::TrainingBegan& began);
  void hear(WorkerState& worker, const protocol::StepMetrics& metrics);
  void hear(WorkerState& worker, const protocol::Evaluation& evaluation);
  void hear(WorkerState& worker, const protocol::CheckpointSaved& saved);
  void hear(WorkerState& worker, const protocol::Signalled& signalled);
  void hear(WorkerState& worker, const protocol::Finished& finished);
  void hear(WorkerState& worker, const protocol::Failed& failed);

  // In coordinator_requests.cpp.
  void hear(WorkerState& worker, const protocol::SaveObstacle& obstacle);
  void on(const SaveAsked&);
  void on(const StopAsked& stop);
  void on(const Interrupted&);
  void request_stop(int signal);
  void await_program_stop();

  // In coordinator_nodes.cpp.
  void on(const AgentJoined& joined);
  void on(const AgentLost& lost);
  void on(const LeaseEnded& ended);
  void on(const AgentChecked& checked);
  void on(const AgentSignalled& signalled);
  void on(const SparePort& spare);
  void on(const StarterEnded& ended);
  void muster();
  void gather();
  void take_in_arrivals();
  void regroup(const std::string& reason);
  void ask_to_leave(int agent, const StopAsked& stop);
  void let_go(int agent);
  void dismiss(const Dismiss& dismissal);
  void start_preflight();
  void conclude_preflight(const Preflight::Verdict& verdict);
  void lose(int agent, std::string how);
  bool evict_survivors();
  void give_up(protocol::FaultKind kind, const std::string& cause);

  void start_generation();
  void finish(WorkerState& worker, protocol::Outcome outcome);
  bool saves_on_request() const { return runs_program() ? generation_.can_save : generation_.training_began; }
  void check_health();
  Seconds unusual_standstill() const;
  void fail_generation(protocol::Fault fault);
  void blame(protocol::Fault fault);
  void dismiss_workers(int signal = SIGTERM);
  void clear_workers(Seconds patience);
  void advance();
  void conclude_generation();
  void conclude_fault(const protocol::Fault& fault);
  void restart_after(const protocol::Fault& fault);
  void restart();
  void tell_withheld_cause();
  void end(ExitCode code);
  bool in_progress() const { return stage_ == Stage::kWorking || stage_ == Stage::kAwaitingCause; }
  bool has_started() const { return !generation_.workers.empty(); }
  bool has_ranks_on(int agent) const;
  bool runs_program() const { return plan_.membership.runs_program; }
  void say(std::string line) { actions_.emplace_back(Say{std::move(line)}); }
  void say_once(const std::string& line);

  /// A process inside a driver or a dead file system can outlast SIGKILL, but runs no more of our code.
  static constexpr Seconds kKillPatience{30};

  const JobPlan plan_;
  const Timeouts timeouts_ = plan_.timeouts();
  Stage stage_ = Stage::kGathering;
  Roster roster_{plan_.membership};
  /// The agents that go once this generation has ended.
  std::set<int> leaving_;
  std::optional<FalseStart> false_start_;
  std::optional<Preflight> preflight_;
  int preflights_ = 0;
  Seconds gathering_since_{0};
  bool gathering_mentioned_ = false;
  Generation generation_;
  /// The time for which the coordinator has been running; see Timeouts::longest_gap.
  Seconds now_{0};
  std::optional<Seconds> last_event_time_;
  /// The last time that the coordinator stood still for about as long as a lease.
  std::optional<Pause> pause_;
  /// When kAwaitingCause, kLeaving or kClearing gives up, or the wait for a program to end its step.
  Seconds deadline_{0};

  /// All of the status that is not read off the generation.
  protocol::JobStatus status_;
  /// After faults: in all, and since the job last made progress.
  int restarts_made_ = 0;
  int restarts_used_ = 0;
  /// Progress is a checkpoint beyond this step.
  std::int64_t furthest_checkpoint_ = 0;
  /// The faults that were restarted after, and whose steps no checkpoint has passed.
  std::vector<protocol::Fault> faults_ahead_;
  int first_world_size_ = 0;
  std::int64_t global_batch_ = 0;
  int stop_signal_ = 0;
  std::string checkpoint_ = plan_.shared.checkpoint;
  bool training_began_ = false;
  bool save_owed_ = false;
  bool quitting_ = false;
  std::optional<Seconds> interrupted_at_;
  /// An error that may repeat and end the job, which would state it a second time.
  std::optional<protocol::Fault> withheld_;
  std::set<std::string> notes_;
  Actions actions_;
};

}  // namespace shardrun::launcher
