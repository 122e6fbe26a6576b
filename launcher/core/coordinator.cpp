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
/// The share of a lease after which an agent may have given its coordinator up.
constexpr double kLeaseAtRisk = 2.0 / 3;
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
  if (runs_program()) status_.cannot_save = "the program is not training on shardrun's engine";
}

Actions Coordinator::handle(const Event& event, Seconds time) {
  if (stage_ == Stage::kEnded) return {};
  const Seconds gap = time - last_event_time_.value_or(time);
  now_ += std::clamp(gap, Seconds(0), timeouts_.longest_gap());
  if (gap >= kLeaseAtRisk * timeouts_.heartbeat) pause_ = {.length = gap, .ended_at = now_};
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
    status.workers.push_back(
        {.rank = worker.rank,
         .host = generation_.slots[worker.rank].host,
         .pid = worker.pid,
         .position = worker.beat.position,
         .alive = !worker.exited,
         .silent_seconds = worker.exited || !worker.owes_heartbeats() ? 0 : (now_ - worker.heard_at).count(),
         .memory_bytes = worker.beat.memory_bytes});
  }
  if (in_progress()) status.waiting_for = generation_.waiting_for;
  status.straggler = generation_.stragglers.straggler();
  return status;
}

// ---- Time, and the coordinator's own failures

void Coordinator::on(const Tick&) {
  if (stage_ == Stage::kWorking) check_health();
  if (stage_ == Stage::kWorking && runs_program() && generation_.requests.stop) await_program_stop();
  muster();
}

void Coordinator::on(const CoordinatorFailed& failed) {
  const Fault fault{
      .kind = FaultKind::kCoordinator, .position = {.step = status_.step}, .cause = failed.cause};
  if (stage_ == Stage::kGathering) {
    give_up(fault.kind, fault.cause);
  } else if (in_progress()) {
    fail_generation(fault);
  } else if (stage_ == Stage::kClearing && !(generation_.fault && is_final(generation_.fault->kind))) {
    // The workers may have failed of the same thing first, and must not be restarted into it.
    blame(fault);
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
  // A worker that is still loading may be silent for long. Once it is suspended, heartbeat_timeout counts.
  if (!worker.joined) worker.heard_at = now_;
}

void Coordinator::on(WorkerState& worker, const protocol::Exit& exit) {
  const bool unexpected = worker.at_work();
  worker.exited = true;
  // A program shares no position with its agent.
  if (!runs_program()) worker.beat.position = exit.position;
  if (unexpected && in_progress() && runs_program() && exit.code == 0 && exit.signal == 0) {
    finish(worker, Outcome::kSucceeded);
  } else if (unexpected && in_progress()) {
    Fault fault = diagnose(worker.rank, exit, runs_program());
    fault.position = worker.beat.position;
    fail_generation(std::move(fault));
  } else if (auto& fault = generation_.fault;
             fault && fault->kind == FaultKind::kFrozen && fault->rank == worker.rank) {
    // The frozen worker may have got further than its last heartbeat said.
    status_.faults.back().position = fault->position = worker.beat.position;
  }
}

void Coordinator::on(WorkerState& worker, const Joined&) {
  if (!admits(generation_.number, worker.rank)) return;
  worker.joined = true;
  worker.heard_at = generation_.moved_at = now_;

  const Slot& slot = generation_.slots[worker.rank];
  protocol::Assignment assignment = plan_.shared;
  assignment.rank = worker.rank;
  assignment.world_size = static_cast<int>(generation_.slots.size());
  assignment.local_rank = slot.local_rank;
  assignment.local_world_size = slot.local_world_size;
  assignment.generation = generation_.number;
  assignment.training_began = training_began_;
  assignment.checkpoint = checkpoint_;
  assignment.gpu = slot.gpu;
  assignment.threads = slot.threads;
  assignment.address = slot.address;
  assignment.heartbeat_seconds = timeouts_.heartbeat_interval(assignment.world_size).count();
  if (global_batch_ > 0 && assignment.world_size != first_world_size_)
    assignment.global_batch = global_batch_;
  actions_.emplace_back(std::move(assignment));
  if (generation_.requests.saves > 0 || generation_.requests.stop)
    actions_.emplace_back(generation_.requests);
}

/// A worker of ours that has left is dead or soon silent. A program may go on, and attach again.
void Coordinator::on(WorkerState& worker, const Left&) {
  if (!runs_program()) return;
  worker.joined = false;
  if (worker.rank == 0 && !worker.outcome && generation_.can_save)
    hear(worker, protocol::SaveObstacle{"the program has ended"});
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
  // A worker that goes back to its start is about to replace its program, and then joins again.
  if (beat.position.phase == protocol::Phase::kStarting &&
      worker.beat.position.phase != beat.position.phase && beat.moves > worker.beat.moves &&
      !runs_program()) {
    worker.joined = false;
  }
  worker.beat = beat;
  if (!in_progress()) return;
  // A job that only evaluates never begins to train.
  if (beat.position.phase == protocol::Phase::kEvaluating) status_.state = JobState::kRunning;
  if (worker.rank == 0 && beat.task) actions_.emplace_back(*beat.task);
}

void Coordinator::hear(WorkerState&, const protocol::Note& note) { say_once(note.line); }

void Coordinator::hear(WorkerState&, const protocol::TrainingBegan& began) {
  training_began_ = generation_.training_began = true;
  if (in_progress()) status_.state = JobState::kRunning;
  status_.step = began.finished_steps;
  status_.total_steps = began.total_steps;
  generation_.stepped_at = now_;
  // A program may have started again from the beginning, or with another model.
  if (runs_program()) status_.checkpoint_step.reset();
  if (began.finished_steps > 0) status_.checkpoint_step = began.finished_steps;
  furthest_checkpoint_ = std::max(furthest_checkpoint_, began.finished_steps);
  actions_.emplace_back(began);
}

void Coordinator::hear(WorkerState& worker, const protocol::StepMetrics& metrics) {
  // A program need not say that it trains, and may count its steps again for another model.
  if (!runs_program() && (!generation_.training_began || metrics.step <= status_.step)) return;
  status_.step = metrics.step;
  status_.loss = metrics.loss;
  generation_.longest_step =
      std::max(generation_.longest_step, now_ - std::exchange(generation_.stepped_at, now_));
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
  status_.checkpoint_path = checkpoint_ = saved.path;
  save_owed_ = false;
  if (saved.step > furthest_checkpoint_) {
    furthest_checkpoint_ = saved.step;
    restarts_used_ = 0;
    std::erase_if(faults_ahead_, [&](const Fault& fault) { return fault.position.step < saved.step; });
  }
  actions_.emplace_back(saved);
}

void Coordinator::hear(WorkerState& worker, const protocol::Signalled& signalled) {
  ask_to_leave(
      generation_.slots[worker.rank].agent,
      {fmt::format("{} to rank {}", protocol::signal_name(signalled.signal), worker.rank), signalled.signal});
}

void Coordinator::hear(WorkerState& worker, const protocol::Finished& finished) {
  // A program has succeeded when it exits. Its engine says only that it has saved for a stop.
  if (!in_progress() || (runs_program() && !generation_.on_engine)) return;
  if (worker.rank == 0) generation_.results = finished.results;
  finish(worker, finished.outcome);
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

/// Throws InputError, and then has changed nothing.
void Coordinator::start_generation() {
  std::vector<Slot> slots = roster_.place(plan_.launch);
  Sizing sizing;
  if (!has_started()) {
    if (plan_.size) sizing = plan_.size(static_cast<int>(slots.size()));
    first_world_size_ = static_cast<int>(slots.size());
    global_batch_ = sizing.global_batch;
  }
  generation_ = {.number = has_started() ? generation_.number + 1 : 0,
                 .slots = std::move(slots),
                 .moved_at = now_,
                 .requests = {.saves = save_owed_ ? 1 : 0}};
  const protocol::Position start{.phase =
                                     runs_program() ? protocol::Phase::kRunning : protocol::Phase::kStarting};
  for (int rank = 0; rank < std::ssize(generation_.slots); ++rank) {
    generation_.workers.push_back(
        {.rank = rank, .is_program = runs_program(), .beat = {.position = start}, .heard_at = now_});
  }
  status_.restarts = generation_.number;
  if (runs_program()) status_.state = JobState::kRunning;
  stage_ = Stage::kWorking;
  actions_.emplace_back(
      StartGeneration{.generation = generation_.number,
                      .restarts = restarts_made_,
                      .max_restarts = restarts_made_ - restarts_used_ + plan_.launch.max_restarts,
                      .slots = generation_.slots,
                      .master_port = roster_.find(generation_.slots.front().agent)->spare_port});
  for (std::string& note : sizing.notes) say(std::move(note));
}

void Coordinator::finish(WorkerState& worker, Outcome outcome) {
  worker.outcome = outcome;
  generation_.moved_at = now_;
  const auto has_finished = [](const WorkerState& other) { return other.outcome.has_value(); };
  if (stage_ != Stage::kWorking || !std::ranges::all_of(generation_.workers, has_finished)) return;
  if (runs_program() && !std::ranges::all_of(generation_.workers, &WorkerState::exited)) {
    // The signal is for the program's own handler, and for a script around it.
    dismiss_workers(generation_.requests.stop ? generation_.requests.signal : SIGTERM);
    return;
  }
  stage_ = Stage::kLeaving;
  deadline_ = now_ + kLeavingPatience;
}

void Coordinator::check_health() {
  const std::optional<Holdup> holdup =
      find_holdup(generation_.workers, now_ - generation_.moved_at, timeouts_, now_);
  generation_.waiting_for = holdup ? holdup->ranks : std::vector<int>();
  if (!holdup) {
    generation_.warned = false;
  } else if (holdup->overdue) {
    fail_generation(diagnose(*holdup, generation_.workers));
  } else if (!generation_.warned && (holdup->silent || holdup->duration >= unusual_standstill())) {
    generation_.warned = true;
    say(describe(*holdup, generation_.workers, timeouts_));
  }
}

/// A job whose every step is slow gets one warning, not one for each step.
Seconds Coordinator::unusual_standstill() const {
  return std::min(2 * generation_.longest_standstill, timeouts_.step / 2);
}

void Coordinator::fail_generation(Fault fault) {
  blame(std::move(fault));
  dismiss_workers();
}

/// Makes `fault` the generation's one cause, in place of any other.
void Coordinator::blame(Fault fault) {
  fault.generation = generation_.number;
  if (fault.kind == FaultKind::kLostPeer) fault.suspects = suspects_of_lost_peer(generation_.workers);
  if (fault.suspects.size() == 1 && fault.kind != FaultKind::kLostNode)
    fault.rank = std::exchange(fault.suspects, {}).front();
  if (fault.rank) fault.host = generation_.slots[*fault.rank].host;
  for (const WorkerState& worker : generation_.workers) {
    const bool blamed = fault.rank == worker.rank || std::ranges::binary_search(fault.suspects, worker.rank);
    if (!blamed && !worker.outcome) fault.consequences.push_back(worker.rank);
  }
  if (!status_.faults.empty() && status_.faults.back().generation == fault.generation)
    status_.faults.pop_back();
  status_.faults.push_back(fault);
  const bool may_restart = fault.kind == FaultKind::kLostNode
                               ? roster_.can_fill(/*started=*/true)
                               : restarts_used_ < plan_.launch.max_restarts && !is_final(fault.kind);
  if (may_restart && !status_.stopping) status_.state = JobState::kRecovering;
  generation_.fault = std::move(fault);
}

/// A program gets `signal` and time to end by itself; our own workers have nothing to put in order.
void Coordinator::dismiss_workers(int signal) {
  if (!runs_program()) {
    clear_workers(kKillPatience);
    return;
  }
  stage_ = Stage::kClearing;
  deadline_ = now_ + plan_.shutdown;
  generation_.signal = signal;
  actions_.emplace_back(KillWorkers{signal});
}

void Coordinator::clear_workers(Seconds patience) {
  stage_ = Stage::kClearing;
  deadline_ = now_ + patience;
  generation_.signal = SIGKILL;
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
  const bool all_gone = std::ranges::all_of(workers, &WorkerState::exited);
  if (!all_gone && now_ < deadline_) return;
  if (!all_gone && generation_.signal != SIGKILL) {
    clear_workers(kKillPatience);
  } else if (!all_gone && !quitting_ && !std::exchange(generation_.evicted, true) && evict_survivors()) {
    // The leases of the evicted nodes end well before this.
    deadline_ = now_ + 2 * timeouts_.heartbeat;
  } else {
    conclude_generation();
  }
}

void Coordinator::conclude_generation() {
  const auto succeeded = [](const WorkerState& worker) { return worker.outcome == Outcome::kSucceeded; };
  if (std::ranges::all_of(generation_.workers, succeeded) && !generation_.fault) {
    end(ExitCode::kSucceeded);
  } else if (quitting_) {
    end(ExitCode::kQuit);
  } else if (generation_.fault) {
    conclude_fault(Fault(*generation_.fault));
  } else if (generation_.regrouping && !status_.stopping) {
    restart();
  } else {
    end(ExitCode::kStopped);
  }
}

void Coordinator::conclude_fault(const Fault& fault) {
  // Nothing is known of a program's steps.
  const bool repeated = !runs_program() && repeats(fault, faults_ahead_);
  // A scheduler's signal reaches a program too, and what that saves is its own affair.
  const bool all_saved = runs_program() || status_.step == status_.checkpoint_step.value_or(0);
  const bool fault_came_first = status_.state == JobState::kRecovering;
  const int max_restarts = plan_.launch.max_restarts;
  if (fault.kind == FaultKind::kBadInput) {
    end(training_began_ ? ExitCode::kFailed : ExitCode::kBadInput);
  } else if (status_.stopping && (all_saved || fault_came_first)) {
    say(describe(fault));
    end(ExitCode::kStopped);
  } else if (status_.stopping || fault.kind == FaultKind::kCoordinator ||
             !roster_.can_fill(/*started=*/true)) {
    end(ExitCode::kFailed);
  } else if (fault.kind == FaultKind::kLostNode) {
    say(describe(fault));
    restart();
  } else if (repeated) {
    say("the same fault came back at the same step, so the job is not restarted again");
    end(ExitCode::kFailed);
  } else if (restarts_used_ >= max_restarts) {
    if (max_restarts > 0) say(fmt::format("no restarts are left (max_restarts is {})", max_restarts));
    end(ExitCode::kFailed);
  } else {
    restart_after(fault);
  }
}

void Coordinator::restart_after(const Fault& fault) {
  ++restarts_made_;
  faults_ahead_.push_back(fault);
  tell_withheld_cause();
  if (!runs_program() && (fault.kind == FaultKind::kError || fault.kind == FaultKind::kCrash))
    withheld_ = fault;
  say(fmt::format("{}; restarting ({} of {})", withheld_ ? headline(fault) : describe(fault),
                  ++restarts_used_, plan_.launch.max_restarts));
  restart();
}

void Coordinator::restart() {
  status_.state = JobState::kRecovering;
  stage_ = Stage::kGathering;
  gathering_since_ = now_;
  gathering_mentioned_ = false;
  while (!leaving_.empty()) let_go(*leaving_.begin());
  muster();
}

void Coordinator::tell_withheld_cause() {
  if (const std::optional<Fault> fault = std::exchange(withheld_, std::nullopt)) {
    say(fmt::format("restart {} was because {}", fault->generation + 1, describe(*fault)));
  }
}

void Coordinator::say_once(const std::string& line) {
  if (notes_.size() >= kMaxNotes) notes_.clear();
  if (notes_.insert(line).second) say(line);
}

void Coordinator::end(ExitCode code) {
  const bool failed = code == ExitCode::kFailed || code == ExitCode::kBadInput;
  if (failed && withheld_ && withheld_->cause == status_.faults.back().cause) withheld_.reset();
  tell_withheld_cause();
  status_.state = code == ExitCode::kSucceeded ? JobState::kSucceeded : JobState::kStopped;
  if (failed) status_.state = JobState::kFailed;
  status_.stopping = false;
  stage_ = Stage::kEnded;
  actions_.emplace_back(EndJob{code, generation_.results, stop_signal_});
}

}  // namespace shardrun::launcher
