#include "launcher/core/watchdog.h"

#include <algorithm>
#include <map>
#include <tuple>

#include <fmt/format.h>

#include "launcher/core/faults.h"

namespace shardrun::launcher {
namespace {

using namespace std::chrono_literals;

/// Before its first heartbeat a worker is loading gigabytes of libraries, perhaps over a network.
Seconds silence_allowed(const WorkerState& worker, const Timeouts& timeouts) {
  if (worker.joined || worker.suspended) return timeouts.heartbeat;
  return std::max({timeouts.step, 6 * timeouts.heartbeat, Seconds(60s)});
}

bool waits_for_store(const WorkerState& worker) { return worker.at_work() && worker.beat.waits_for_store; }

Seconds worth_mentioning(Seconds allowed) { return std::min(allowed / 2.5, Seconds(15s)); }

std::optional<Holdup> find_silence(const Workers& workers, const Timeouts& timeouts, Seconds now) {
  Holdup holdup{.silent = true};
  for (const WorkerState& worker : workers) {
    const Seconds silence = now - worker.heard_at;
    const Seconds allowed = silence_allowed(worker, timeouts);
    if (!worker.at_work() || !worker.owes_heartbeats() || silence < worth_mentioning(allowed)) continue;
    holdup.ranks.push_back(worker.rank);
    holdup.duration = std::max(holdup.duration, silence);
    holdup.overdue |= silence >= allowed;
  }
  return holdup.ranks.empty() ? std::nullopt : std::optional(holdup);
}

/// All ranks enter the same collectives in the same order, so those that wait have entered one that
/// the culprit has not. If its device hangs and not its host, it has reached fewer.
std::vector<int> furthest_behind(const Workers& workers) {
  std::map<std::tuple<std::int64_t, std::int64_t, bool>, std::vector<int>> by_place;
  for (const WorkerState& worker : workers) {
    const protocol::Heartbeat& beat = worker.beat;
    if (!worker.at_work()) continue;
    by_place[{beat.rounds + beat.enqueued, beat.reached, beat.waits_for_store}].push_back(worker.rank);
  }
  return by_place.empty() ? std::vector<int>() : by_place.begin()->second;
}

std::string explain_silence(const Holdup& holdup, const WorkerState& worker) {
  const char* reason = "the process is frozen, or its host is out of reach";
  if (!worker.joined) reason = "it never joined the job";
  if (worker.suspended) reason = "the process is frozen by a stop signal (SIGSTOP)";
  return fmt::format("no heartbeat for {:.3g} s (heartbeat_timeout): {}", holdup.duration.count(), reason);
}

std::string explain_standstill(const Holdup& holdup, const Workers& workers) {
  const protocol::Heartbeat& beat = workers[holdup.ranks.front()].beat;
  const std::int64_t entered = beat.rounds + beat.enqueued;
  std::string text = fmt::format("hung: no progress for {:.0f} s (step_timeout)", holdup.duration.count());
  const auto is_ahead = [&](const WorkerState& other) {
    return other.beat.rounds + other.beat.enqueued > entered;
  };
  if (std::ranges::any_of(workers, is_ahead)) {
    text += fmt::format(", while the others wait in collective {}", entered + 1);
  } else if (!workers[holdup.ranks.front()].joined) {
    text += ", while the others wait for it to join the job";
  } else if (holdup.ranks.size() > 1) {
    text += ", and no rank is behind the others";
  }
  return text;
}

}  // namespace

Seconds Timeouts::heartbeat_interval(int world_size) const {
  return std::min({Seconds(world_size <= 64 ? 250ms : 1s), heartbeat / 8, step / 8});
}

Seconds Timeouts::tick_interval() const { return longest_gap() / 4; }

Seconds Timeouts::longest_gap() const { return std::min({Seconds(1s), heartbeat / 4, step / 4}); }

std::optional<Holdup> find_holdup(const Workers& workers, Seconds standstill, const Timeouts& timeouts,
                                  Seconds now) {
  // A program's rank owes no heartbeats before it joins, so only those that wait for it show that it is late.
  const bool awaited = workers.front().is_program && std::ranges::any_of(workers, waits_for_store);
  const bool watched = awaited || std::ranges::all_of(workers, &WorkerState::joined);
  const bool stalled = watched && standstill >= timeouts.step;
  if (std::optional<Holdup> silence = find_silence(workers, timeouts, now)) {
    silence->overdue |= stalled;
    return silence;
  }
  if (!watched || standstill < worth_mentioning(timeouts.step)) return std::nullopt;
  Holdup holdup{.ranks = furthest_behind(workers), .duration = standstill, .overdue = stalled};
  if (holdup.ranks.empty()) return std::nullopt;
  // A program may do anything between its steps, so it hangs only inside the engine, or if a rank waits.
  const protocol::Phase phase = workers[holdup.ranks.front()].beat.position.phase;
  const bool in_engine = phase != protocol::Phase::kForward && phase != protocol::Phase::kRunning;
  const bool nobody_waits = std::ssize(holdup.ranks) == std::ranges::count_if(workers, &WorkerState::at_work);
  return workers.front().is_program && nobody_waits && !in_engine && !awaited ? std::nullopt
                                                                              : std::optional(holdup);
}

protocol::Fault diagnose(const Holdup& holdup, const Workers& workers) {
  const WorkerState& first = workers[holdup.ranks.front()];
  // A frozen worker's counters are old, so with a short step_timeout it may only look hung.
  const bool frozen = holdup.silent || first.suspended;
  return {.kind = frozen ? protocol::FaultKind::kFrozen : protocol::FaultKind::kHang,
          .position = first.beat.position,
          .cause = frozen ? explain_silence(holdup, first) : explain_standstill(holdup, workers),
          .suspects = holdup.ranks};
}

std::string describe(const Holdup& holdup, const Workers& workers, const Timeouts& timeouts) {
  const WorkerState& first = workers[holdup.ranks.front()];
  return fmt::format("waiting for {} {}: {} for {:.0f} s, of {:g} s allowed", describe_ranks(holdup.ranks),
                     describe(first.beat.position), holdup.silent ? "no heartbeat" : "no progress",
                     holdup.duration.count(),
                     (holdup.silent ? silence_allowed(first, timeouts) : timeouts.step).count());
}

}  // namespace shardrun::launcher
