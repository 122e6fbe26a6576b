#include "launcher/core/coordinator.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include <fmt/format.h>

#include "launcher/core/faults.h"
#include "proto/names.h"

namespace shardrun::launcher {
namespace {

using protocol::Fault;
using protocol::FaultKind;
using protocol::JobState;
using protocol::Outcome;

/// A large process can take seconds to die after its peers have noticed.
constexpr Seconds kCausePatience{5};
constexpr Seconds kLeavingPatience{5};
/// A process inside a driver or a dead file system can outlast SIGKILL, but runs no more of our code.
constexpr Seconds kKillPatience{30};
constexpr Seconds kQuitPatience{0.5};
/// Wrappers such as `timeout` pass one Ctrl-C on to both the process and its group.
constexpr Seconds kSameInterrupt{0.05};
constexpr std::size_t kMaxNotes = 10'000;

auto movement(const protocol::Heartbeat& beat) {
  return std::tie(beat.moves, beat.rounds, beat.enqueued, beat.reached, beat.completed);
}

/// The ranks that did not say that they had lost a peer, or all if each did.
std::vector<int> suspects_of_lost_peer(const Workers& workers) {
  const bool all_lost = std::ranges::all_of(workers, &WorkerState::lost_peer);
  std::vector<int> ranks;
  for (const WorkerState& worker : workers) {
    if (all_lost || !worker.lost_peer) ranks.push_back(worker.rank);
  }
  return ranks;
}

}  // namespace

Coordinator::Coordinator(JobPlan plan) : plan_(std::move(plan)) {
  for (const Slot& slot : plan_.slots) missing_agents_.insert(slot.node);
}

Actions Coordinator::handle(const Event& event, Seconds time) {
  if (stage_ == Stage::kEnded) return {};
  now_ += std::clamp(time - last_event_time_.value_or(time), Seconds(0), plan_.timeouts.longest_gap());
  last_event_time_ = time;
  std::visit([this](const auto& content) { on(content); }, event);
  advance();
  return std::exchange(actions_, {});
}

bool Coordinator::admits(int generation, int rank) const {
  return in_progress() && generation == generation_.number && rank >= 0 &&
         rank < std::ssize(generation_.workers) && !generation_.workers[rank].joined;
}

protocol::JobStatus Coordinator::status() const {
  protocol::JobStatus status = status_;
  for (const WorkerState& worker : generation_.workers) {
    if (worker.pid == 0) continue;
    status.workers.push_back({.rank = worker.rank,
                              .host = plan_.slots[worker.rank].host,
                              .pid = worker.pid,
                              .position = worker.beat.position,
                              .alive = !worker.exited,
                              .silent_seconds = worker.exited ? 0 : (now_ - worker.heard_at).count()});
  }
  if (in_progress()) status.waiting_for = generation_.waiting_for;
  status.straggler = generation_.stragglers.straggler();
  return status;
}

// ---- Time, agents and the user

void Coordinator::on(const Tick&) {
  if (stage_ == Stage::kWorking) check_health();
  if (stage_ == Stage::kAwaitingAgents && now_ > plan_.timeouts.step + kKillPatience) {
    on(CoordinatorFailed{"an agent never joined the job"});
  }
}

void Coordinator::on(const AgentJoined& agent) {
  missing_agents_.erase(agent.node);
  if (stage_ == Stage::kAwaitingAgents && missing_agents_.empty()) start_generation(0);
}

void Coordinator::on(const AgentLost& agent) {
  const auto slot = std::ranges::find(plan_.slots, agent.node, &Slot::node);
  if (slot == plan_.slots.end()) return;
  missing_agents_.insert(agent.node);
  for (WorkerState& worker : generation_.workers)
    worker.exited |= plan_.slots[worker.rank].node == agent.node;
  on(CoordinatorFailed{fmt::format("the agent on {} is gone", slot->host)});
}

void Coordinator::on(const CoordinatorFailed& failed) {
  if (stage_ == Stage::kAwaitingAgents || in_progress()) {
    fail_generation(
        {.kind = FaultKind::kCoordinator, .position = {.step = status_.step}, .cause = failed.cause});
  }
}

void Coordinator::on(const SaveAsked&) {
  save_owed_ = true;
  if (stage_ != Stage::kWorking) return;
  ++generation_.requests.saves;
  actions_.emplace_back(generation_.requests);
}

void Coordinator::on(const StopAsked& stop) {
  if (std::exchange(status_.stopping, true)) return;
  if (stage_ == Stage::kWorking && generation_.training_began) {
    say(fmt::format("{}: saving a checkpoint, then stopping", stop.source));
    generation_.requests.stop = true;
    actions_.emplace_back(generation_.requests);
  } else if (stage_ == Stage::kWorking || stage_ == Stage::kAwaitingAgents) {
    say(fmt::format("{}: stopping; there is nothing new to save", stop.source));
    clear_workers(kKillPatience);
  }
}

void Coordinator::on(const Interrupted&) {
  if (!interrupted_at_) {
    interrupted_at_ = now_;
    on(StopAsked{"Ctrl-C (press it again to quit at once)"});
  } else if (now_ - *interrupted_at_ >= kSameInterrupt && !std::exchange(quitting_, true)) {
    clear_workers(kQuitPatience);
  }
}

// ---- Workers' processes

void Coordinator::on(const WorkerEvent& event) {
  if (event.generation != generation_.number || event.rank < 0 ||
      event.rank >= std::ssize(generation_.workers)) {
    return;
  }
  std::visit([&](const auto& what) { on(generation_.workers[event.rank], what); }, event.what);
}

void Coordinator::on(WorkerState& worker, const Spawned& spawned) { worker.pid = spawned.pid; }

void Coordinator::on(WorkerState& worker, const Suspended& suspended) {
  worker.suspended = suspended.suspended;
  // Its long allowance for loading ends here, and the usual one begins.
  if (!worker.joined) worker.heard_at = now_;
}

void Coordinator::on(WorkerState& worker, const protocol::Exit& exit) {
  const bool unexpected = worker.at_work();
  worker.exited = true;
  worker.beat.position = exit.position;
  if (unexpected && in_progress()) {
    fail_generation(diagnose(worker.rank, exit));
  } else if (auto& fault = generation_.fault;
             fault && fault->kind == FaultKind::kFrozen && fault->rank == worker.rank) {
    // It may have got further than its last heartbeat said.
    status_.faults.back().position = fault->position = exit.position;
  }
}

void Coordinator::on(WorkerState& worker, const Joined&) {
  if (!admits(generation_.number, worker.rank)) return;
  worker.joined = true;
  worker.heard_at = generation_.moved_at = now_;

  const Slot& slot = plan_.slots[worker.rank];
  protocol::Assignment assignment = plan_.shared;
  assignment.rank = worker.rank;
  assignment.world_size = static_cast<int>(plan_.slots.size());
  assignment.local_rank = slot.local_rank;
  assignment.local_world_size = slot.local_world_size;
  assignment.generation = generation_.number;
  assignment.training_began = training_began_;
  assignment.gpu = slot.gpu;
  assignment.threads = slot.threads;
  assignment.address = slot.address;
  assignment.heartbeat_seconds = plan_.timeouts.heartbeat_interval(assignment.world_size).count();
  actions_.emplace_back(std::move(assignment));
  if (generation_.requests.saves > 0 || generation_.requests.stop)
    actions_.emplace_back(generation_.requests);
}

// ---- Workers' reports

void Coordinator::on(WorkerState& worker, const protocol::Report& report) {
  if (!worker.joined) return;
  worker.heard_at = now_;
  std::visit([&](const auto& content) { hear(worker, content); }, report);
}

void Coordinator::hear(WorkerState& worker, const protocol::Heartbeat& beat) {
  if (worker.exited) return;
  if (movement(beat) != movement(worker.beat)) {
    const Seconds standstill = now_ - std::exchange(generation_.moved_at, now_);
    if (generation_.training_began)
      generation_.longest_standstill = std::max(generation_.longest_standstill, standstill);
  }
  worker.beat = beat;
  if (!in_progress()) return;
  // A job that only evaluates never begins to train.
  if (beat.position.phase == protocol::Phase::kEvaluating) status_.state = JobState::kRunning;
  if (worker.rank == 0 && beat.task) actions_.emplace_back(*beat.task);
}

void Coordinator::hear(WorkerState&, const protocol::Note& note) {
  if (notes_.size() >= kMaxNotes) notes_.clear();
  if (notes_.insert(note.line).second) say(note.line);
}

void Coordinator::hear(WorkerState&, const protocol::TrainingBegan& began) {
  training_began_ = generation_.training_began = true;
  if (in_progress()) status_.state = JobState::kRunning;
  status_.step = began.finished_steps;
  status_.total_steps = began.total_steps;
  if (began.finished_steps > 0) status_.checkpoint_step = began.finished_steps;
  actions_.emplace_back(began);
}

void Coordinator::hear(WorkerState& worker, const protocol::StepMetrics& metrics) {
  if (!generation_.training_began || metrics.step <= status_.step) return;
  status_.step = metrics.step;
  status_.loss = metrics.loss;
  worker.beat.position.step = std::max(worker.beat.position.step, metrics.step);
  generation_.stragglers.observe(generation_.workers, now_);
  if (withheld_ && metrics.step > withheld_->position.step) tell_withheld_cause();
  actions_.emplace_back(metrics);
}

void Coordinator::hear(WorkerState&, const protocol::Evaluation& evaluation) {
  actions_.emplace_back(evaluation);
}

void Coordinator::hear(WorkerState&, const protocol::CheckpointSaved& saved) {
  status_.checkpoint_step = saved.step;
  save_owed_ = false;
  actions_.emplace_back(saved);
}

void Coordinator::hear(WorkerState& worker, const protocol::Signalled& signalled) {
  on(StopAsked{fmt::format("{} to rank {}", protocol::signal_name(signalled.signal), worker.rank)});
}

void Coordinator::hear(WorkerState& worker, const protocol::Finished& finished) {
  if (!in_progress()) return;
  worker.outcome = finished.outcome;
  generation_.moved_at = now_;
  if (worker.rank == 0) generation_.results = finished.results;
  const auto has_finished = [](const WorkerState& other) { return other.outcome.has_value(); };
  if (stage_ == Stage::kWorking && std::ranges::all_of(generation_.workers, has_finished)) {
    stage_ = Stage::kLeaving;
    deadline_ = now_ + kLeavingPatience;
  }
}

void Coordinator::hear(WorkerState& worker, const protocol::Failed& failed) {
  if (!in_progress() || !worker.at_work()) return;
  Fault fault{.position = worker.beat.position, .cause = failed.cause};
  if (failed.failure != protocol::Failure::kLostPeer) {
    fault.kind = failed.failure == protocol::Failure::kBadInput ? FaultKind::kBadInput : FaultKind::kError;
    fault.rank = worker.rank;
    fail_generation(std::move(fault));
    return;
  }
  worker.lost_peer = true;
  if (stage_ == Stage::kAwaitingCause) return;
  fault.kind = FaultKind::kLostPeer;
  generation_.fault = std::move(fault);
  stage_ = Stage::kAwaitingCause;
  deadline_ = now_ + kCausePatience;
}

// ---- The life of a generation

void Coordinator::start_generation(int number) {
  generation_ = {.number = number, .moved_at = now_, .requests = {.saves = save_owed_ ? 1 : 0}};
  for (int rank = 0; rank < std::ssize(plan_.slots); ++rank) {
    generation_.workers.push_back({.rank = rank, .heard_at = now_});
  }
  status_.restarts = number;
  stage_ = Stage::kWorking;
  actions_.emplace_back(StartGeneration{number});
}

void Coordinator::check_health() {
  const std::optional<Holdup> holdup =
      find_holdup(generation_.workers, now_ - generation_.moved_at, plan_.timeouts, now_);
  generation_.waiting_for = holdup ? holdup->ranks : std::vector<int>();
  if (!holdup) {
    generation_.warned = false;
  } else if (holdup->overdue) {
    fail_generation(diagnose(*holdup, generation_.workers));
  } else if (!generation_.warned && (holdup->silent || holdup->duration >= unusual_standstill())) {
    generation_.warned = true;
    say(describe(*holdup, generation_.workers, plan_.timeouts));
  }
}

/// A job whose every step is slow gets one warning, not one for each step.
Seconds Coordinator::unusual_standstill() const {
  return std::min(2 * generation_.longest_standstill, plan_.timeouts.step / 2);
}

void Coordinator::fail_generation(Fault fault) {
  fault.generation = generation_.number;
  if (fault.kind == FaultKind::kLostPeer) fault.suspects = suspects_of_lost_peer(generation_.workers);
  if (fault.suspects.size() == 1) fault.rank = std::exchange(fault.suspects, {}).front();
  if (fault.rank) fault.host = plan_.slots[*fault.rank].host;
  for (const WorkerState& worker : generation_.workers) {
    const bool blamed = fault.rank == worker.rank || std::ranges::binary_search(fault.suspects, worker.rank);
    if (!blamed && !worker.outcome) fault.consequences.push_back(worker.rank);
  }
  status_.faults.push_back(fault);
  const bool may_restart = generation_.number < plan_.max_restarts && fault.kind != FaultKind::kBadInput;
  if (may_restart && !status_.stopping) status_.state = JobState::kRecovering;
  generation_.fault = std::move(fault);
  clear_workers(kKillPatience);
}

void Coordinator::clear_workers(Seconds patience) {
  stage_ = Stage::kClearing;
  deadline_ = now_ + patience;
  actions_.emplace_back(KillWorkers{});
}

/// Leaves a stage that has nothing more to wait for.
void Coordinator::advance() {
  const Workers& workers = generation_.workers;
  if (stage_ == Stage::kAwaitingCause &&
      (now_ >= deadline_ || std::ranges::none_of(workers, &WorkerState::at_work))) {
    fail_generation(*generation_.fault);
  }
  if (stage_ != Stage::kLeaving && stage_ != Stage::kClearing) return;
  if (std::ranges::all_of(workers, &WorkerState::exited) ||
      (stage_ == Stage::kClearing && now_ >= deadline_)) {
    conclude_generation();
  } else if (now_ >= deadline_) {
    clear_workers(kKillPatience);
  }
}

void Coordinator::conclude_generation() {
  const auto succeeded = [](const WorkerState& worker) { return worker.outcome == Outcome::kSucceeded; };
  if (!generation_.workers.empty() && std::ranges::all_of(generation_.workers, succeeded) &&
      !generation_.fault) {
    end(ExitCode::kSucceeded);
  } else if (quitting_) {
    end(ExitCode::kQuit);
  } else if (generation_.fault) {
    conclude_fault(Fault(*generation_.fault));
  } else {
    end(ExitCode::kStopped);
  }
}

void Coordinator::conclude_fault(const Fault& fault) {
  const std::vector<Fault> earlier(status_.faults.begin(), status_.faults.end() - 1);
  const bool repeated = repeats(fault, earlier);
  const bool all_saved = status_.step == status_.checkpoint_step.value_or(0);
  const bool fault_came_first = status_.state == JobState::kRecovering;
  if (fault.kind == FaultKind::kBadInput) {
    end(training_began_ ? ExitCode::kFailed : ExitCode::kBadInput);
  } else if (status_.stopping && (all_saved || fault_came_first)) {
    say(describe(fault));
    end(ExitCode::kStopped);
  } else if (status_.stopping || fault.kind == FaultKind::kCoordinator || !missing_agents_.empty()) {
    end(ExitCode::kFailed);
  } else if (repeated) {
    say("the same fault came back at the same step, so the job is not restarted again");
    end(ExitCode::kFailed);
  } else if (generation_.number >= plan_.max_restarts) {
    if (plan_.max_restarts > 0)
      say(fmt::format("no restarts are left (max_restarts is {})", plan_.max_restarts));
    end(ExitCode::kFailed);
  } else {
    restart_after(fault);
  }
}

void Coordinator::restart_after(const Fault& fault) {
  tell_withheld_cause();
  if (fault.kind == FaultKind::kError || fault.kind == FaultKind::kCrash) withheld_ = fault;
  say(fmt::format("{}; restarting ({} of {})", withheld_ ? headline(fault) : describe(fault),
                  generation_.number + 1, plan_.max_restarts));
  status_.state = JobState::kRecovering;
  start_generation(generation_.number + 1);
}

void Coordinator::tell_withheld_cause() {
  if (const std::optional<Fault> fault = std::exchange(withheld_, std::nullopt)) {
    say(fmt::format("restart {} was because {}", fault->generation + 1, describe(*fault)));
  }
}

void Coordinator::end(ExitCode code) {
  const bool failed = code == ExitCode::kFailed || code == ExitCode::kBadInput;
  if (failed && withheld_ && withheld_->cause == status_.faults.back().cause) withheld_.reset();
  tell_withheld_cause();
  status_.state = code == ExitCode::kSucceeded ? JobState::kSucceeded : JobState::kStopped;
  if (failed) status_.state = JobState::kFailed;
  status_.stopping = false;
  stage_ = Stage::kEnded;
  actions_.emplace_back(EndJob{code, generation_.results});
}

}  // namespace shardrun::launcher
