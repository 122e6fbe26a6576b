// The Coordinator's decisions about nodes: who joins, when there are enough, and what follows when one comes
// or goes.

#include <algorithm>
#include <utility>

#include "launcher/core/coordinator.h"
#include "launcher/core/faults.h"
#include "proto/names.h"
#include "proto/worker_process.h"
#include "runtime/base/error.h"

namespace shardrun::launcher {
namespace {

using protocol::FaultKind;

constexpr Seconds kQuietGathering{3};
constexpr Seconds kFalseStartPatience{3};

/// The first reason, since the others are mostly the same one as other nodes saw it.
std::string summarise(const std::map<int, std::string>& refused) {
  const std::string& first = refused.begin()->second;
  if (refused.size() == 1) return first;
  return fmt::format("{}. The preflight also failed for {}", first, counted(refused.size() - 1, "more node"));
}

}  // namespace

// ---- Coming

void Coordinator::on(const AgentJoined& joined) {
  const std::optional<Refusal> refusal = roster_.judge(joined.application, has_started());
  if (!refusal) {
    roster_.add(joined.agent, joined.application, now_);
    actions_.emplace_back(Welcome{joined.agent});
    if (roster_.size() > plan_.membership.nodes.max) {
      say(fmt::format("{} joined a job that is full, and waits as a spare", joined.application.node.host));
    }
    muster();
    return;
  }
  const bool wrong_job = refusal->kind == Refusal::Kind::kWrongJob;
  actions_.emplace_back(Dismiss{.agent = joined.agent, .reason = refusal->reason, .wrong_job = wrong_job});
  if (refusal->kind == Refusal::Kind::kIncompatible && !has_started()) {
    if (!false_start_) false_start_ = {.cause = refusal->reason, .deadline = now_ + kFalseStartPatience};
    ++false_start_->refused;
    muster();
  } else if (!wrong_job) {
    say_once("refused a node: " + refusal->reason);
  }
}

void Coordinator::on(const SparePort& spare) {
  if (Member* member = roster_.find(spare.agent)) member->spare_port = spare.port;
  if (stage_ == Stage::kGathering) muster();
}

void Coordinator::on(const StarterEnded& ended) {
  if (!roster_.cross_off(ended.node_rank)) return;
  const std::string cause =
      fmt::format("cannot start an agent on {}: {}", plan_.membership.listed[ended.node_rank], ended.cause);
  if (!has_started() && !roster_.can_fill(/*started=*/false)) {
    give_up(FaultKind::kBadInput, cause);
  } else {
    say(cause);
    muster();
  }
}

void Coordinator::on(const AgentChecked& checked) {
  if (!preflight_) return;
  preflight_->hear(checked);
  muster();
}

/// Does whatever the roster and the time now call for.
void Coordinator::muster() {
  if (stage_ != Stage::kGathering && stage_ != Stage::kWorking) return;
  if (false_start_) {
    const bool all_came = roster_.size() + false_start_->refused >= plan_.membership.nodes.max;
    if (all_came || now_ >= false_start_->deadline) give_up(FaultKind::kBadInput, false_start_->cause);
    return;
  }
  if (preflight_) {
    const std::optional<Preflight::Verdict> verdict = preflight_->verdict(now_);
    if (!verdict) return;
    preflight_.reset();
    conclude_preflight(*verdict);
  }
  if (stage_ == Stage::kGathering) {
    gather();
  } else if (stage_ == Stage::kWorking) {
    take_in_arrivals();
  }
}

void Coordinator::gather() {
  const Seconds waited = now_ - gathering_since_;
  const bool quorum = roster_.has_quorum(has_started(), now_);
  if (!roster_.can_fill(has_started())) {
    give_up(FaultKind::kCoordinator, roster_.describe_shortage());
  } else if (!quorum && waited > plan_.membership.join_timeout + plan_.membership.last_call) {
    give_up(FaultKind::kCoordinator,
            fmt::format("after {:.0f} s (join_timeout), {}", waited.count(), roster_.describe_shortage()));
  } else if (!quorum && waited > kQuietGathering && !roster_.has_quorum(/*started=*/true, now_) &&
             !std::exchange(gathering_mentioned_, true)) {
    say("waiting: " + roster_.describe_shortage());
  }
  if (!quorum) return;

  const std::vector<Member> team = roster_.team();
  if (team.size() == 1 && !team.front().application.remote) {
    roster_.find(team.front().agent)->ready = true;
  } else if (!std::ranges::all_of(team, &Member::ready)) {
    start_preflight();
    return;
  }
  // A program needs a MASTER_PORT, which rank 0's agent is about to offer.
  if (runs_program() && team.front().spare_port == 0) return;
  try {
    start_generation();
  } catch (const InputError& error) {
    give_up(FaultKind::kBadInput, error.what());
  }
}

/// Only an arrival that has passed its preflight disturbs a job that is running.
void Coordinator::take_in_arrivals() {
  const config::NodeRange& nodes = plan_.membership.nodes;
  const bool steps_are_done = status_.total_steps > 0 && status_.step >= status_.total_steps;
  if (status_.stopping || generation_.regrouping || nodes.min == nodes.max || steps_are_done) return;
  const std::vector<Member> team = roster_.team();
  if (!std::ranges::all_of(team, &Member::ready)) {
    start_preflight();
    return;
  }
  std::set<int> at_work;
  for (const Slot& slot : generation_.slots) at_work.insert(slot.agent);
  std::vector<std::string> arrivals;
  for (const Member& member : team) {
    if (!at_work.contains(member.agent)) arrivals.push_back(member.host());
  }
  // Ranks that have finished would have to start over.
  if (arrivals.empty() || !std::ranges::all_of(generation_.workers, &WorkerState::at_work)) return;
  regroup(describe_hosts(arrivals) + " joined");
}

/// Ends the generation without a fault, and with nothing lost.
void Coordinator::regroup(const std::string& reason) {
  const bool saves = saves_on_request();
  say(fmt::format("{}; {}", reason, saves ? "saving a checkpoint to go on from" : "starting again"));
  if (std::exchange(generation_.regrouping, true)) return;
  if (saves) {
    request_stop(SIGTERM);
  } else {
    dismiss_workers();
  }
}

void Coordinator::start_preflight() {
  preflight_.emplace(++preflights_, roster_.team(), now_);
  for (CheckNode& order : preflight_->orders()) actions_.emplace_back(std::move(order));
}

void Coordinator::conclude_preflight(const Preflight::Verdict& verdict) {
  std::map<int, std::string> refused = verdict.refused;
  if (!has_started() && !refused.empty()) {
    give_up(FaultKind::kBadInput, summarise(refused));
    return;
  }
  for (const int agent : verdict.passed) roster_.find(agent)->ready = true;
  try {
    std::vector<Member> team = roster_.team();
    std::erase_if(team, [](const Member& member) { return !member.ready; });
    if (has_started() && !team.empty()) place_workers(plan_.launch, nodes_of(team));
  } catch (const InputError& error) {
    for (const int agent : verdict.passed) refused[agent] = error.what();
  }
  for (const auto& [agent, reason] : refused) {
    say_once("refused a node: " + reason);
    dismiss({.agent = agent, .reason = reason});
  }
}

// ---- Going

void Coordinator::on(const AgentSignalled& signalled) {
  const Member* member = roster_.find(signalled.agent);
  if (member == nullptr) return;
  ask_to_leave(signalled.agent,
               {fmt::format("{} to the agent on {}", protocol::signal_name(signalled.signal), member->host()),
                signalled.signal});
}

/// A signal to one of a node's processes takes only that node out of a job that can do without it. A
/// scheduler's warning is meant for the whole job.
void Coordinator::ask_to_leave(int agent, const StopAsked& stop) {
  const Member* member = roster_.find(agent);
  const bool only_node = !protocol::is_warning(stop.signal);
  if (status_.stopping || member == nullptr || (only_node && leaving_.contains(agent))) return;
  const bool is_at_work = stage_ != Stage::kGathering && has_ranks_on(agent);
  const bool enough_stay = roster_.size() - std::ssize(leaving_) > plan_.membership.nodes.min;
  const bool some_finished = std::ranges::any_of(generation_.workers, [](const WorkerState& worker) {
    return worker.outcome == protocol::Outcome::kSucceeded;
  });
  if (!only_node || !member->application.remote || !enough_stay || (is_at_work && some_finished)) {
    on(stop);
    return;
  }
  const std::string reason = fmt::format("{}: {} leaves the job", stop.source, member->host());
  if (is_at_work && stage_ == Stage::kWorking) {
    regroup(reason);
  } else {
    say(reason);
  }
  if (is_at_work) {
    leaving_.insert(agent);
    generation_.regrouping = true;
  } else {
    let_go(agent);
  }
}

void Coordinator::let_go(int agent) {
  dismiss({.agent = agent,
           .code = ExitCode::kStopped,
           .reason = "this node has left the job, which goes on without it"});
}

void Coordinator::dismiss(const Dismiss& dismissal) {
  roster_.remove(dismissal.agent);
  leaving_.erase(dismissal.agent);
  if (preflight_ && preflight_->involves(dismissal.agent)) preflight_.reset();
  actions_.emplace_back(dismissal);
}

bool Coordinator::has_ranks_on(int agent) const {
  return std::ranges::count(generation_.slots, agent, &Slot::agent) > 0;
}

void Coordinator::on(const AgentLost& lost) {
  lose(lost.agent, "its agent ended, or the connection to it broke");
  muster();
}

void Coordinator::on(const LeaseEnded& ended) {
  lose(ended.agent,
       fmt::format("it was silent for {:g} s (heartbeat_timeout); the host is down, frozen or cut off",
                   timeouts_.heartbeat.count()));
  for (WorkerState& worker : generation_.workers)
    worker.exited |= generation_.slots[worker.rank].agent == ended.agent;
  muster();
}

void Coordinator::lose(int agent, std::string how) {
  const Member* member = roster_.find(agent);
  if (member == nullptr) return;
  const std::string host = member->host();
  const bool after_pause =
      member->application.remote && pause_ && now_ - pause_->ended_at <= 2 * timeouts_.longest_gap();
  if (after_pause) {
    how = fmt::format(
        "the coordinator was paused for {:.0f} s, so the lease of {} ran out; a heartbeat_timeout well above "
        "such pauses survives them",
        pause_->length.count(), host);
  }
  protocol::Fault fault{.kind = FaultKind::kLostNode, .host = host, .cause = how};
  dismiss({.agent = agent, .code = ExitCode::kFailed, .reason = "the job gave this node up: " + how});

  bool was_needed = false;
  for (const WorkerState& worker : generation_.workers) {
    if (generation_.slots[worker.rank].agent != agent) continue;
    fault.suspects.push_back(worker.rank);
    fault.position = worker.beat.position;
    was_needed |= !worker.outcome;
  }
  if (after_pause && !roster_.can_fill(/*started=*/true))
    fault = {.kind = FaultKind::kCoordinator, .position = {.step = status_.step}, .cause = how};
  // Its ranks' silence, or what their peers made of it, may have been noticed first.
  const std::optional<protocol::Fault>& noticed = generation_.fault;
  const bool explains = stage_ == Stage::kClearing && noticed && !is_final(noticed->kind) &&
                        noticed->kind != FaultKind::kLostNode;
  if (was_needed && in_progress()) {
    fail_generation(std::move(fault));
  } else if (was_needed && explains) {
    blame(std::move(fault));
  } else if (!status_.stopping && stage_ != Stage::kLeaving) {
    say(fmt::format("the node {} has left: {}", host, how));
  }
}

/// Gives up the remote nodes whose workers have outlasted SIGKILL. Returns whether there are any.
bool Coordinator::evict_survivors() {
  bool any = false;
  for (const WorkerState& worker : generation_.workers) {
    const int agent = generation_.slots[worker.rank].agent;
    const Member* member = roster_.find(agent);
    if (worker.exited || (member != nullptr && !member->application.remote)) continue;
    any = true;
    lose(agent, "its workers did not end when they were killed");
  }
  return any;
}

/// Ends a job in which no workers run.
void Coordinator::give_up(FaultKind kind, const std::string& cause) {
  status_.faults.push_back(
      {.kind = kind, .position = {.step = status_.step}, .cause = cause, .generation = generation_.number});
  end(kind == FaultKind::kBadInput && !training_began_ ? ExitCode::kBadInput : ExitCode::kFailed);
}

}  // namespace shardrun::launcher
