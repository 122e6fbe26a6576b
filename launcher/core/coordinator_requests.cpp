// The Coordinator's handling of requests to save and to stop.

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "launcher/core/coordinator.h"

namespace shardrun::launcher {
namespace {

constexpr Seconds kQuitPatience{0.5};
/// Wrappers such as `timeout` pass one Ctrl-C on to both the process and its group.
constexpr Seconds kSameInterrupt{0.05};

}  // namespace

void Coordinator::hear(WorkerState&, const protocol::SaveObstacle& obstacle) {
  generation_.on_engine = true;
  generation_.can_save = obstacle.reason.empty();
  status_.cannot_save = obstacle.reason;
}

void Coordinator::on(const SaveAsked&) {
  if (!status_.cannot_save.empty()) return;
  save_owed_ = true;
  if (stage_ != Stage::kWorking) return;
  ++generation_.requests.saves;
  actions_.emplace_back(generation_.requests);
}

void Coordinator::on(const StopAsked& stop) {
  // A program may have taken a warning for no more than a request to save.
  const bool winds_up = runs_program() && stage_ == Stage::kClearing && generation_.signal != SIGKILL;
  if (winds_up && stop.signal == SIGTERM && std::exchange(generation_.signal, SIGTERM) != SIGTERM)
    actions_.emplace_back(KillWorkers{SIGTERM});
  const int signal = stop.signal != 0 ? stop.signal : SIGTERM;
  if (std::exchange(status_.stopping, true)) {
    if (stage_ == Stage::kWorking && runs_program() && signal == SIGTERM) request_stop(signal);
    return;
  }
  stop_signal_ = stop.signal;
  if (stage_ == Stage::kWorking && saves_on_request()) {
    say(fmt::format("{}: saving a checkpoint, then stopping", stop.source));
    request_stop(signal);
  } else if (stage_ == Stage::kWorking && runs_program()) {
    const std::string loss = generation_.on_engine ? " without a save, since " + status_.cannot_save : "";
    say(fmt::format("{}: stopping{}", stop.source, loss));
    dismiss_workers(signal);
  } else if (stage_ == Stage::kWorking || stage_ == Stage::kGathering) {
    say(fmt::format("{}: stopping; there is nothing new to save", stop.source));
    stage_ == Stage::kWorking ? clear_workers(kKillPatience) : end(ExitCode::kStopped);
  }
}

/// Asks the ranks to save at the end of their step, and then to stop.
void Coordinator::request_stop(int signal) {
  if (!std::exchange(generation_.requests.stop, true)) deadline_ = now_;
  generation_.requests.signal = signal;
  actions_.emplace_back(generation_.requests);
}

/// A program can save only at the end of a step, and may be doing something else for a long time. Here
/// `deadline_` is when it was asked to stop, or last showed that it is on its way there.
void Coordinator::await_program_stop() {
  const auto is_saving = [](const WorkerState& worker) {
    return worker.beat.position.phase == protocol::Phase::kSaving;
  };
  deadline_ = std::ranges::any_of(generation_.workers, is_saving)
                  ? now_
                  : std::max(deadline_, generation_.stepped_at);
  const bool all_saved = status_.step == status_.checkpoint_step.value_or(0);
  const Seconds patience = std::max(3 * generation_.longest_step, all_saved ? Seconds(1) : plan_.shutdown);
  if (now_ - deadline_ < patience) return;
  if (!all_saved)
    say(fmt::format("no step has ended in {:.0f} s, so the program cannot save", patience.count()));
  dismiss_workers(generation_.requests.signal);
}

void Coordinator::on(const Interrupted&) {
  if (!interrupted_at_) {
    interrupted_at_ = now_;
    on(StopAsked{"Ctrl-C (press it again to quit at once)", SIGINT});
  } else if (now_ - *interrupted_at_ >= kSameInterrupt && !std::exchange(quitting_, true)) {
    clear_workers(kQuitPatience);
  }
}

}  // namespace shardrun::launcher
